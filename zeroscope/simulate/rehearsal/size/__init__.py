"""Builds a small model in place of the true one, and has the libraries treat it as the true one."""
