"""Patches libraries inside a rank."""
