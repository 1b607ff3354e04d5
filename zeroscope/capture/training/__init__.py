"""Gradients and updates."""
