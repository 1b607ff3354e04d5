"""Comparisons across ranks."""
