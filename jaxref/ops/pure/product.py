"""The elementwise product and its backward function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxref.errors import InputError
from jaxref.ops.operands import operand


def mul(
    a: ArrayLike, b: ArrayLike, *, dtype: Any = np.float64
) -> tuple[Array, Callable[[ArrayLike], tuple[Array, Array]]]:
    """The elementwise product, with its backward function. Under `jit`, call that inside the same jitted function.

    Args:
        a: An array.
        b: An array that broadcasts with it.
        dtype: Only in `jaxref.ops.pure`: float64, which needs x64 mode, or float32.

    Returns:
        `a * b`, and `backward(out_grad)`, which gives `(a_grad, b_grad)`. Each gradient is summed back to its operand's
        shape. `backward` uses the operands as they were at this call. If they are one array, its gradient is the sum of
        the two.

    Examples:
        >>> product, backward = mul([1, 2], 3)
        >>> backward([1, 1])
        (array([3., 3.]), array(3.))
    """
    a, b = operand("a", a, dtype), operand("b", b, dtype)
    try:
        shape = np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise InputError(f"a {a.shape} and b {b.shape} do not broadcast together") from None
    product, pull_back = jax.vjp(lambda a, b: jnp.broadcast_to(a, shape) * jnp.broadcast_to(b, shape), a, b)

    def backward(out_grad: ArrayLike) -> tuple[Array, Array]:
        out_grad = operand("out_grad", out_grad, dtype)
        if out_grad.shape != shape:
            raise InputError(f"out_grad has shape {out_grad.shape}, but the product has shape {shape}")
        return pull_back(out_grad)

    return product, backward
