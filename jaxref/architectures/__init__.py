"""From a config or GGUF metadata to a spec, and from a spec to its tensors."""
