"""Convolution in one to three dimensions, and its three backward passes, in NumPy float64.

Channels come last: input is [batch, *space, in], weight [out, *kernel, in / groups], and output [batch, *space, out].
The options are `stride=1`, `padding=0` and `dilation=1`, each an int or one a spatial dimension, and `groups=1`.
A dimension's padding may be a pair, (before, after). `channels_first=True` puts the channels on axis 1, as torch does.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxref.kernels.precision import in_x64
from jaxref.ops import pure
from jaxref.ops.convolution_inputs import BackwardData, BackwardWeight, Forward
from jaxref.ops.operands import refuse_dtype, to_numpy


def conv_forward(
    input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None, **options: Any
) -> NDArray[np.float64]:
    """Convolution in one to three spatial dimensions. As in torch and cuDNN, the kernel is not flipped.

        output[n, p, o] = bias[o] + Σ over k, c of weight[o, k, c] input[n, p stride + k dilation - before, c]

    Input outside its bounds is zero. With groups, c runs over the input channels of o's group.

    Args:
        input: [batch, *space, in].
        weight: [out, *kernel, in / groups].
        bias: [out].
        **options: `stride=1`, `padding=0` and `dilation=1` are each an int, or one for each dimension. A dimension's
            padding may be a pair, (before, after). `groups=1` cuts the channels into consecutive runs.
            `channels_first=True` puts the channels on axis 1 of every array, as torch does.

    Returns:
        The output, [batch, *space, out].

    Examples:
        >>> conv_forward([[[1], [2], [3]]], [[[1], [10]]]).ravel()
        array([21., 32.])
    """
    return convolve(Forward(input, weight, bias), **options)


def conv_backward_data(
    out_grad: ArrayLike, weight: ArrayLike, input_shape: Sequence[int], **options: Any
) -> NDArray[np.float64]:
    """The gradient of `sum(output * out_grad)` for a convolution's input.

    Args:
        out_grad: [batch, *space, out].
        weight: [out, *kernel, in / groups].
        input_shape: The input's shape. Under a stride, several shapes give the same output's.
        **options: `stride`, `padding`, `dilation`, `groups` and `channels_first`, as in `conv_forward`.

    Returns:
        The gradient, in `input_shape`.
    """
    return convolve(BackwardData(out_grad, weight, input_shape), **options)


def conv_backward_weight(
    input: ArrayLike, out_grad: ArrayLike, weight_shape: Sequence[int], **options: Any
) -> NDArray[np.float64]:
    """The gradient of `sum(output * out_grad)` for a convolution's weight.

    Args:
        input: [batch, *space, in].
        out_grad: [batch, *space, out].
        weight_shape: The weight's shape, [out, *kernel, in / groups].
        **options: `stride`, `padding`, `dilation`, `groups` and `channels_first`, as in `conv_forward`.

    Returns:
        The gradient, in `weight_shape`.
    """
    return convolve(BackwardWeight(input, out_grad, weight_shape), **options)


@in_x64
def conv_backward_bias(out_grad: ArrayLike, *, channels_first: bool = False) -> NDArray[np.float64]:
    """The gradient of `sum(output * out_grad)` for a convolution's bias.

    Args:
        out_grad: [batch, *space, out].
        channels_first: The channels are on axis 1.

    Returns:
        `out_grad` summed over batch and space, [out].
    """
    return to_numpy(pure.conv_backward_bias(out_grad, channels_first=channels_first))


@in_x64
def convolve(inputs: Forward | BackwardData | BackwardWeight, **options: Any) -> NDArray[np.float64]:
    """Runs a convolution or one of its backward passes, from a value that holds the operands.

    Args:
        inputs: A `Forward`, a `BackwardData` or a `BackwardWeight`.
        **options: `stride`, `padding`, `dilation`, `groups` and `channels_first`, as in `conv_forward`.

    Returns:
        The result of `conv_forward`, `conv_backward_data` or `conv_backward_weight`.
    """
    refuse_dtype(options)
    return to_numpy(pure.convolve(inputs, **options))
