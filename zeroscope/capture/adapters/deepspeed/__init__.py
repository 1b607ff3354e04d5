"""The DeepSpeed adapter. Each of DeepSpeed's private names appears in one of its files."""
