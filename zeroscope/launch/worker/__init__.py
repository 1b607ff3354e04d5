"""A rank's process, from its start to its exit."""
