"""Starting processes, and the messages between them."""
