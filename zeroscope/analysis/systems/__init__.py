"""What analysis knows of each system: its capabilities, and its words and advice for each kind of fault."""
