"""Stops a job at a checkpoint, and notes what the steps after it start from."""
