"""Starts, watches, talks to and ends ranks."""
