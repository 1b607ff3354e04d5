"""Compares what the ranks trained on: their samples, their inputs and their random draws."""
