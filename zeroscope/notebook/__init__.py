"""The notebook interface: the magics, and the panel for a paused run."""
