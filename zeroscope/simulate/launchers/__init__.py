"""Gives a rank what the program expects of its usual launcher: torchrun, `deepspeed` or `accelerate launch`."""
