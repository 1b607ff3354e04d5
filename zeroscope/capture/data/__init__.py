"""Records what each rank trains on: its samples, its inputs and its random draws, as indices and digests."""
