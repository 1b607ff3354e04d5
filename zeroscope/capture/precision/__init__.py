"""What 16-bit floats lose: updates that round away, and buffers that a cast rounded."""
