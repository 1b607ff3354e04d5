"""Runs inside a rank and records facts."""
