"""Shortens a job to a few steps, in which it does each thing that it is configured to do."""
