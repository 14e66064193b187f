"""`check`: the verdict on a forward pass."""
