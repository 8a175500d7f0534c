"""A whole layer of a mixture of experts: gate and up, the activation, down, and the weighted sum."""
