"""`linear` and `swiglu`."""
