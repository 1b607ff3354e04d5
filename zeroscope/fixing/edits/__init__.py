"""Tools that change source code and keep its comments and layout. They know nothing of findings."""
