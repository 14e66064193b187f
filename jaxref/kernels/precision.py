"""Keeps float64 float64: the x64 context, and the one way to write a product."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.errors import InputError
from jaxref.kernels.residues import primitive
from jaxref.kernels.residues.choice import asked

# JAX's default is TF32 on GPUs and bfloat16 on TPUs.
HIGHEST = jax.lax.Precision.HIGHEST

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def einsum(subscripts: str, left: Array, right: Array) -> Array:
    native = functools.partial(jnp.einsum, subscripts, precision=HIGHEST)
    return unless_on_tpu(native, functools.partial(native, _dot_general=primitive.dot_general), left, right)


def matmul(left: Array, right: Array) -> Array:
    subscripts = "...ij,...jk->...ik" if left.ndim > 1 else "j,...jk->...k"
    by_residues = functools.partial(jnp.einsum, subscripts, _dot_general=primitive.dot_general)
    return unless_on_tpu(functools.partial(jnp.matmul, precision=HIGHEST), by_residues, left, right)


def solve_unit_lower(matrix: Array, right: Array) -> Array:
    """x, where x + (the part of `matrix` below its diagonal) x = `right`."""

    def by_substitution(matrix: Array, right: Array) -> Array:
        below, index = jnp.tril(matrix, -1), jnp.arange(matrix.shape[-1], dtype=jnp.int32)

        def eliminate(x: Array, row: Array) -> tuple[Array, None]:
            return jnp.where(index[:, None] > row, x - below[..., row, None] * x[..., row, None, :], x), None

        return jax.lax.scan(eliminate, right, index)[0]

    native = functools.partial(jax.lax.linalg.triangular_solve, left_side=True, lower=True, unit_diagonal=True)
    return unless_on_tpu(native, by_substitution, matrix, right)


def unless_on_tpu(usual: Callable[..., Result], on_tpu: Callable[..., Result], *operands: Any) -> Result:
    """A TPU imitates a float64 with two float32, so it has neither float64 products nor a float64's bits."""
    if asked() != "residues" or all(operand.dtype.itemsize < 8 for operand in operands):
        return usual(*operands)
    return jax.lax.platform_dependent(*operands, tpu=on_tpu, default=usual)


def largest(dtype: Any) -> float:
    """Of the finite numbers. A TPU's float64 has only the range of a float32."""
    return float(jnp.finfo(np.float32 if jax.default_backend() == "tpu" else dtype).max)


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
