"""A rank as a process: its children, its exit and its environment."""
