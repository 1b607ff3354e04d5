"""What a kernel keeps from cell to cell: sessions, paused runs and the fork server."""
