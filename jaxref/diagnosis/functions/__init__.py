"""Verdicts for kernels: any function written in JAX, and its gradients."""
