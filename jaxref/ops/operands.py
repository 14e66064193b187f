"""Takes a caller's arrays in, and hands results back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxref.arrays import as_numpy
from jaxref.errors import InputError
from jaxref.precision import compute_dtype


def operand(name: str, value: Any, dtype: Any) -> Array:
    """`value` as a JAX array of `dtype`, which later changes to `value` cannot reach."""
    dtype = compute_dtype(dtype)
    if not isinstance(value, Array):
        value = as_numpy(name, value)
    if not np.can_cast(value.dtype, np.float64, "same_kind"):
        raise InputError(f"{name} must be an array of real numbers, not of {value.dtype}")
    if isinstance(value, np.ndarray):
        # JAX may alias the NumPy array that it is given, so it gets a private copy.
        return jnp.asarray(np.array(value, dtype, order="C"))
    return jax.lax.convert_element_type(value, dtype)


def to_numpy(result: Array) -> NDArray[np.float64]:
    """A copy, since NumPy's view of a JAX array is read-only."""
    return np.array(result)
