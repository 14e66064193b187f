"""Weights as checkpoints store them, and how each stored type becomes numbers."""
