"""Normalisations."""

import jax.numpy as jnp
from jax import Array, lax

from jaxref.spec import Norm


def rms_norm(spec: Norm, x: Array, weight: Array | None = None) -> Array:
    """x / sqrt(mean(x²) + ε) * (offset + weight), over the last axis."""
    normed = x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + spec.epsilon)
    if weight is None:
        return normed
    gain = weight.astype(x.dtype)
    return normed * (gain + spec.offset if spec.offset else gain)


def l2_norm(x: Array, epsilon: float = 1e-6) -> Array:
    """x / sqrt(sum(x²) + ε). The epsilon is under the root: x / max(|x|, ε) is another function."""
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + epsilon)
