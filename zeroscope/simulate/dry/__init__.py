"""The dry run: one process plays rank 0 of any number, with tensors that have shapes and no values.

The tensors are ordinary CPU tensors over memory that nothing touches, and a dispatch mode skips the arithmetic. So
libraries, and capture, run as they do in a real run.
"""
