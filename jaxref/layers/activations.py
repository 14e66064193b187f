"""Elementwise functions."""

import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

Activation = Literal["silu", "gelu", "gelu_tanh", "gelu_fast", "gelu_sigmoid", "relu", "relu2", "sigmoid", "softplus"]


def gelu_tanh(x: Array, root: float = math.sqrt(2 / math.pi)) -> Array:
    # Without the barrier, XLA gives this formula to cuBLASLt as a product's epilogue, which computes it in float32.
    x = lax.optimization_barrier(x)
    return x * (0.5 * (1 + jnp.tanh(root * (x + 0.044715 * x**3))))


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "gelu_tanh": gelu_tanh,
    "gelu_fast": lambda x: gelu_tanh(x, 0.7978845608),  # with √(2/π) cut short
    "gelu_sigmoid": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
}
