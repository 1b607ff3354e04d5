"""Runs inside a rank, and stands in for what the program would have on its cluster."""
