"""Loading 4-bit checkpoints with transformers."""
