"""From events to findings and to state at a moment. No I/O."""
