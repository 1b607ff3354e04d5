"""Keeps what a second or a trial run writes away from the user's files."""
