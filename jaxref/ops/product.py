"""The elementwise product and its backward function, in NumPy float64."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxref.ops import pure
from jaxref.ops.operands import to_numpy
from jaxref.precision import in_x64

Gradients = tuple[NDArray[np.float64], NDArray[np.float64]]


@in_x64
def mul(a: ArrayLike, b: ArrayLike) -> tuple[NDArray[np.float64], Callable[[ArrayLike], Gradients]]:
    """a * b with broadcasting, and `backward(out_grad) -> (a_grad, b_grad)`.

    Each gradient has its operand's shape, summed over the axes that it was broadcast along. `backward` uses a and b as
    they were at this call. If they are one array, its gradient is a_grad + b_grad.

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
