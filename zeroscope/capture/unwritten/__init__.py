"""Finds weights, buffers and optimizer state that are used with values that nothing wrote or restored."""
