"""Reads the stacks of a running job from outside."""
