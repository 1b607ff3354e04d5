"""Explains a job that was not recorded, from where each of its ranks stood."""
