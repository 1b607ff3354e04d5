"""What a dry run changes in each library."""
