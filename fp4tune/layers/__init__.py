"""From a checkpoint's tensors to a packed layer and its launches: sharding, fusing and packing, for any host."""
