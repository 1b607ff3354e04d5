"""Finds the expression that a frame is running, and follows a value through the source."""
