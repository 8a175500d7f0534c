"""Kernels that need no fp4tune: a standalone `.cu`, a C library, or a submission to GPU MODE."""
