"""The reference run of `--verify`, and the comparison with it."""
