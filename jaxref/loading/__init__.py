"""From a model's name to its spec, and to the place of each weight among its tensors."""
