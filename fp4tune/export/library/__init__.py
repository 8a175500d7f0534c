"""A model's kernels as a C library: `export --format library`."""
