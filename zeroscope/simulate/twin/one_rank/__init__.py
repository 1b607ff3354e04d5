"""The reference on one rank: the program with the batches of all ranks together."""
