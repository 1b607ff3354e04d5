"""Sees weights being used: the tensor classes that report, and what is made of their reports."""
