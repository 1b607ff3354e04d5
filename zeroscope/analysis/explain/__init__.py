"""The wording that rules and reports share."""
