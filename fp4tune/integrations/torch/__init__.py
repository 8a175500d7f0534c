"""torch modules with 4-bit weights, and putting them into a model."""
