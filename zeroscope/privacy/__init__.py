"""Which names and values are private, and how to cut text without exposing them."""
