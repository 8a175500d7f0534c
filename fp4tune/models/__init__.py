"""Checkpoint readers, torch modules, and transformers models that stay in 4 bits."""
