"""Finds private text, and puts markers in its place. Each search takes time in proportion to its text."""
