"""A user's own CUDA file as a kernel of a family: reading it, its declarations, compiling it and checking it."""
