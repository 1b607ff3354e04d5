"""Counts a dry run's memory: each allocation, what it is for, and the peak."""
