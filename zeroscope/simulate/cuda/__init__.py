"""Runs code that was written for GPUs on CPU ranks.

The program is shown a GPU, while torch and the libraries see the CPU that they really have, and take their own paths
for it. Every tensor is on the CPU. Where a library refuses to work without a GPU, its module in `libraries` lifts that.
"""
