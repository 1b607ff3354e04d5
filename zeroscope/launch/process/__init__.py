"""Starting processes, the agent that stands in for torchrun's, and the messages between them."""
