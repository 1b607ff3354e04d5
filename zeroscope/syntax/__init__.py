"""What a syntax tree tells of a running expression. Capture records it; analysis needs it for older traces."""
