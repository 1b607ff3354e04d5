"""What a rank runs, and how a cell or a function gets there."""
