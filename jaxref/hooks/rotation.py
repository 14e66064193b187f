"""llama.cpp turns keys and values by a Hadamard matrix before it quantises them, which spreads their outliers."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.kernels.precision import einsum

SMALLEST = 64  # a head whose size is no multiple of this is not turned


def rotation_size(call: str, head_dim: int) -> int | None:
    """How many neighbouring channels of a head are turned together."""
    if head_dim % SMALLEST:
        return None
    return head_dim & -head_dim if call == "key" else SMALLEST


def hadamard(size: int) -> np.ndarray:
    """Sylvester's, scaled so that it is its own inverse."""
    doublings = [np.array([[1.0, 1.0], [1.0, -1.0]])] * (size.bit_length() - 1)
    return functools.reduce(np.kron, doublings) / np.sqrt(size)


def while_rotated(change: Callable[[Array], Array], rows: Array, size: int | None) -> Array:
    """H change(H rows). An engine turns the queries and attention's output instead of turning back, to the same end."""
    if size is None:
        return change(rows)
    matrix = jnp.asarray(hadamard(size))

    def turn(x: Array) -> Array:
        return einsum("...i,ij->...j", x.reshape(*x.shape[:-1], -1, size), matrix).reshape(x.shape)

    return turn(change(turn(rows)))
