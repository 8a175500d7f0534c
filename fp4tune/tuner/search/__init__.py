"""Choosing the configs to try, and the winner among them."""
