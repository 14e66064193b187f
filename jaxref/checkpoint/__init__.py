"""Files, the hub and sources of tensors. Nothing here knows a model."""
