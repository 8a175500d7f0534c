"""fp4tune inside other libraries."""
