"""One file for each kind of finding: its rule, its advice and its explanation."""
