"""Compares a run on several ranks with the same program on one rank."""
