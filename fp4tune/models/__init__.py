"""The module paths that pickles of fp4tune 0.1.0 name."""
