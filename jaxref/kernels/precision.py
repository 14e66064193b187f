"""Keeps float64 float64: the x64 context, and the one way to write a product."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.errors import InputError

# JAX's default is TF32 on GPUs and bfloat16 on TPUs.
HIGHEST = jax.lax.Precision.HIGHEST

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def einsum(subscripts: str, left: Array, right: Array) -> Array:
    return jnp.einsum(subscripts, left, right, precision=HIGHEST)


def in_x64(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Runs `function` with JAX's 64-bit types on, whatever the caller's flag is."""
    return jax.enable_x64(True)(function)


def compute_dtype(dtype: Any) -> np.dtype:
    """Checks that JAX will really compute in `dtype`: with x64 off it narrows float64 in silence."""
    try:
        chosen = np.dtype(dtype)
    except TypeError:
        raise InputError(f"dtype must be float64 or float32, not {dtype!r}") from None
    if chosen not in (np.float64, np.float32):
        raise InputError(f"dtype must be float64 or float32, not {chosen}")
    if jax.dtypes.canonicalize_dtype(chosen) != chosen:
        raise InputError(
            "float64 needs JAX's x64 mode: work inside `with jax.enable_x64(True):`, "
            "or call jax.config.update('jax_enable_x64', True) first"
        )
    return chosen
