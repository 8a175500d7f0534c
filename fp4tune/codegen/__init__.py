"""From a problem and a config to CUDA source and cubins. Importing this package does not import torch."""
