"""Which names and values are secrets."""
