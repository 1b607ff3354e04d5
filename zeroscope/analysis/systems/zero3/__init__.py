"""DeepSpeed's ZeRO-3."""
