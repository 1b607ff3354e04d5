"""Patches libraries inside a rank, in a declared order, and records each patch that finds no name to replace."""
