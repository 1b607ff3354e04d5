"""The launcher's side of a run: it follows the ranks, pauses them and decides when the run is over."""
