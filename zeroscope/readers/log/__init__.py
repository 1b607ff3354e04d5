"""Reads the log of a whole job, as launchers write it."""
