"""`--verify`: the sharded run records its values, and its unsharded twin checks its own against them."""
