"""Follows models: their modules, their weights, their calls, and weights that are swapped."""
