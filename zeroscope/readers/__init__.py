"""Makes an ordinary run of what a job leaves when nobody recorded it: its stacks, its log, its flight recorder."""
