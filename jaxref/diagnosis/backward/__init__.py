"""Verdicts for the gradients of a model."""
