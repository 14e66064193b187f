"""Reads checkpoints: their files, tensors and tokenizers."""
