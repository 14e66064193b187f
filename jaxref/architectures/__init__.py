"""From a config or GGUF metadata to a spec, and the names of its tensors."""
