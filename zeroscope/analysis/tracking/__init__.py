"""State that rules keep across events."""
