"""The small operations between a decoder's 4-bit products: norms, routing, 16-bit layers and the shared expert."""
