"""Quantised safetensors. Each library's format is one file, which says how a module's tensors make a weight."""
