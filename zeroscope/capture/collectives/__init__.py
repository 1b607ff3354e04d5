"""Records collectives, and the waits for them."""
