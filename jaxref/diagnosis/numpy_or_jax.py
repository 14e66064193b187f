"""Statistics run where their arrays lie: in NumPy on a CPU, which compiles nothing, and else on the accelerator."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def placed(tree: Any) -> Any:
    return jax.device_put(tree) if on_accelerator() else jax.tree.map(on_host, tree)


def on_host(array: Any) -> Any:
    """Unless it is being differentiated."""
    return array if isinstance(array, Tracer) else np.asarray(array)


def numpy_or_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `function` the array library as its first argument: that of the caller's first argument."""
    compiled = jax.jit(functools.partial(function, jnp))

    @functools.wraps(function)
    def run(first: Any, *others: Any) -> Any:
        if isinstance(first, jax.Array):
            return compiled(first, *others)
        with np.errstate(all="ignore"):
            return function(np, first, *others)

    return run


@numpy_or_jax
def taken(xp: Any, rows: Any, columns: np.ndarray) -> Any:
    return xp.take_along_axis(rows, columns, axis=1)
