"""From the notes of a run and its unsharded twin to the outcome of `--verify`."""
