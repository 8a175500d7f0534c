"""Choosing, loading and launching kernels."""
