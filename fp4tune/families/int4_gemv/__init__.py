"""The INT4 GEMV."""
