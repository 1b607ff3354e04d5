"""The notebook's front door: the magics, and the panel for a paused run."""
