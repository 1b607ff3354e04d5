"""What a dry run needs of a GPU, what would make that less, and what any run gathers needlessly."""
