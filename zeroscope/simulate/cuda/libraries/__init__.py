"""One module for each library above torch that refuses to work, or works differently, without a GPU."""
