"""The NVFP4 dual GEMM."""
