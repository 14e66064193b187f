"""The elementwise product and its backward function, in NumPy float64."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxref.kernels.precision import in_x64
from jaxref.ops import pure
from jaxref.ops.operands import to_numpy

Gradients = tuple[NDArray[np.float64], NDArray[np.float64]]


@in_x64
def mul(a: ArrayLike, b: ArrayLike) -> tuple[NDArray[np.float64], Callable[[ArrayLike], Gradients]]:
    """The elementwise product, with its backward function.

    Args:
        a: An array.
        b: An array that broadcasts with it.

    Returns:
        `a * b`, and `backward(out_grad)`, which gives `(a_grad, b_grad)`. Each gradient is summed back to its operand's
        shape. `backward` uses the operands as they were at this call. If they are one array, its gradient is the sum of
        the two.

    Examples:
        >>> product, backward = mul([1, 2], 3)
        >>> backward([1, 1])
        (array([3., 3.]), array(3.))
    """
    product, pull_back = pure.mul(a, b)

    @in_x64
    def backward(out_grad: ArrayLike) -> Gradients:
        a_grad, b_grad = pull_back(out_grad)
        return to_numpy(a_grad), to_numpy(b_grad)

    return to_numpy(product), backward
