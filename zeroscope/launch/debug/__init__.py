"""The debugger inside a rank."""
