"""Takes a caller's arrays in, and hands results back."""

import functools
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxref.boundary.arrays import as_numpy
from jaxref.errors import InputError
from jaxref.kernels.precision import Parameters, compute_dtype, in_x64

Option = TypeVar("Option")


def operand(name: str, value: Any, dtype: Any) -> Array:
    """`value` as a JAX array of `dtype`, which later changes to `value` cannot reach."""
    dtype = compute_dtype(dtype)
    if not isinstance(value, Array) or _loses_subnormals(value, dtype):
        value = as_numpy(name, value)
    if not np.can_cast(value.dtype, np.float64, "same_kind"):
        raise InputError(f"{name} must be an array of real numbers, not of {value.dtype}")
    if isinstance(value, np.ndarray):
        # JAX may alias the NumPy array that it is given, so it gets a private copy.
        return jnp.asarray(np.array(value, dtype, order="C"))
    return jax.lax.convert_element_type(value, dtype)


def _loses_subnormals(array: Array, dtype: Any) -> bool:
    """XLA on a CPU reads them as zero when it widens an array, and NumPy does not."""
    widens = not isinstance(array, Tracer) and array.dtype.itemsize < np.dtype(dtype).itemsize
    return widens and [device.platform for device in array.devices()] == ["cpu"]


def by_heads(queries: Any, keys: Any, values: Any, dtype: Any) -> tuple[Array, Array, Array]:
    q, k, v = operand("queries", queries, dtype), operand("keys", keys, dtype), operand("values", values, dtype)
    layout = "each is [batch, time, heads, dim], and not empty"
    fits = q.ndim == k.ndim == 4 and q.size > 0 < k.size and q.shape[::3] == k.shape[::3]
    require(fits, "queries", q, "keys", k, layout)
    require(v.ndim == 4 and v.size > 0 and v.shape[:2] == k.shape[:2], "values", v, "keys", k, layout)
    return q, k, v


def indices(name: str, value: Any, allowed: range | None = None, ignored: int | None = None) -> Array:
    """Whole numbers. Their range is checked where they are known, which they are not under `jit`."""
    array = value if isinstance(value, Tracer) else as_numpy(name, value)
    if array.dtype.kind not in "iu":
        raise InputError(f"{name} must be whole numbers, not {array.dtype}")
    if allowed is not None and isinstance(array, np.ndarray):
        outside = array[((array < allowed.start) | (array >= allowed.stop)) & (array != ignored)]
        if outside.size:
            raise InputError(f"{name} must be from {allowed.start} to {allowed.stop - 1}, but one is {outside[0]}")
    return jnp.array(array, int)


def number(name: str, value: Any, least: float = -math.inf) -> float:
    if not isinstance(value, Real) or not math.isfinite(value) or float(value) < least:
        bound = f" of at least {least}" * (least > -math.inf)
        raise InputError(f"{name} must be a finite number{bound}, not {value!r}")
    return float(value)


def cap_of(softcap: float | None) -> float | None:
    if softcap is not None and not 0 < softcap < np.inf:
        raise InputError(f"softcap must be a positive number, not {softcap!r}")
    return softcap and float(softcap)


def choice(name: str, value: Option, options: Sequence[str]) -> Option:
    if value not in options:
        raise InputError(f"{name} must be one of {', '.join(options)}, not {value!r}")
    return value


def broadcasts(array: Array, shape: Sequence[int]) -> bool:
    sizes = zip(reversed(array.shape), reversed(shape), strict=False)
    return array.ndim <= len(shape) and all(size in (1, whole) for size, whole in sizes)


def require(fits: bool, name: str, array: Array, other_name: str, other: Array, layout: str) -> None:
    if not fits:
        raise InputError(
            f"{name} has the shape {array.shape}, which does not fit {other_name}'s {other.shape}: {layout}"
        )


def in_numpy(function: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
    """A function of `ops.pure` as one of `ops`. A function among its results is made one of `ops` too."""

    def converted(result: Any) -> Any:
        # A copy, since NumPy's view of a JAX array is read-only.
        return in_numpy(result) if callable(result) else np.array(result)

    @in_x64
    @functools.wraps(function)
    def wrapped(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        if "dtype" in kwargs:
            raise InputError("jaxref.ops always computes in float64; dtype is an option of jaxref.ops.pure")
        return jax.tree.map(converted, function(*args, **kwargs))

    return wrapped
