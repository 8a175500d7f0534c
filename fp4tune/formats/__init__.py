"""The 4-bit weight formats, and weights packed in them."""
