"""The NVFP4 GEMV."""
