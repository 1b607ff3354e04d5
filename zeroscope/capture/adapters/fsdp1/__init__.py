"""FSDP1: torch's `FullyShardedDataParallel`, which joins the weights of each unit into one flat parameter."""
