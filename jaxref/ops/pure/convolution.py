"""Convolution. It is linear in each operand, so each backward pass is the forward one transposed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxref.errors import InputError
from jaxref.kernels.precision import HIGHEST
from jaxref.ops.convolution_geometry import Geometry, Shape, as_shape, fit
from jaxref.ops.convolution_inputs import BackwardData, BackwardWeight, Forward
from jaxref.ops.operands import operand


def conv_forward(
    input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None, *, dtype: Any = np.float64, **options: Any
) -> Array:
    """Convolution in one to three spatial dimensions. As in torch and cuDNN, the kernel is not flipped.

        output[n, p, o] = bias[o] + Σ over k, c of weight[o, k, c] input[n, p stride + k dilation - before, c]

    Input outside its bounds is zero. With groups, c runs over the input channels of o's group.

    Args:
        input: [batch, *space, in].
        weight: [out, *kernel, in / groups].
        bias: [out].
        dtype: Only in `jaxref.ops.pure`: float64, which needs x64 mode, or float32.
        **options: `stride=1`, `padding=0` and `dilation=1` are each an int, or one for each dimension. A dimension's
            padding may be a pair, (before, after). `groups=1` cuts the channels into consecutive runs.
            `channels_first=True` puts the channels on axis 1 of every array, as torch does.

    Returns:
        The output, [batch, *space, out].

    Examples:
        >>> conv_forward([[[1], [2], [3]]], [[[1], [10]]]).ravel()
        array([21., 32.])
    """
    input, weight = operand("input", input, dtype), operand("weight", weight, dtype)
    geometry = fit(input.shape, weight.shape, options)
    output = _correlate(input, weight, geometry)
    if bias is None:
        return output
    bias = operand("bias", bias, dtype)
    geometry.check_bias(bias.shape)
    return output + _spread(bias, output.shape, geometry.channels_first)


def conv_backward_data(
    out_grad: ArrayLike, weight: ArrayLike, input_shape: Sequence[int], *, dtype: Any = np.float64, **options: Any
) -> Array:
    """The gradient of `sum(output * out_grad)` for a convolution's input.

    Args:
        out_grad: [batch, *space, out].
        weight: [out, *kernel, in / groups].
        input_shape: The input's shape. Under a stride, several shapes give the same output's.
        dtype: Only in `jaxref.ops.pure`: float64, which needs x64 mode, or float32.
        **options: `stride`, `padding`, `dilation`, `groups` and `channels_first`, as in `conv_forward`.

    Returns:
        The gradient, in `input_shape`.
    """
    out_grad, weight = operand("out_grad", out_grad, dtype), operand("weight", weight, dtype)
    geometry = fit(as_shape("input_shape", input_shape), weight.shape, options)
    geometry.check_out_grad(out_grad.shape)
    return _input_grad(out_grad, weight, geometry)


def conv_backward_weight(
    input: ArrayLike, out_grad: ArrayLike, weight_shape: Sequence[int], *, dtype: Any = np.float64, **options: Any
) -> Array:
    """The gradient of `sum(output * out_grad)` for a convolution's weight.

    Args:
        input: [batch, *space, in].
        out_grad: [batch, *space, out].
        weight_shape: The weight's shape, [out, *kernel, in / groups].
        dtype: Only in `jaxref.ops.pure`: float64, which needs x64 mode, or float32.
        **options: `stride`, `padding`, `dilation`, `groups` and `channels_first`, as in `conv_forward`.

    Returns:
        The gradient, in `weight_shape`.
    """
    input, out_grad = operand("input", input, dtype), operand("out_grad", out_grad, dtype)
    geometry = fit(input.shape, as_shape("weight_shape", weight_shape), options)
    geometry.check_out_grad(out_grad.shape)
    return _weight_grad(input, out_grad, geometry)


def conv_backward_bias(out_grad: ArrayLike, *, channels_first: bool = False, dtype: Any = np.float64) -> Array:
    """The gradient of `sum(output * out_grad)` for a convolution's bias.

    Args:
        out_grad: [batch, *space, out].
        channels_first: The channels are on axis 1.
        dtype: Only in `jaxref.ops.pure`: float64, which needs x64 mode, or float32.

    Returns:
        `out_grad` summed over batch and space, [out].
    """
    out_grad = operand("out_grad", out_grad, dtype)
    shape = out_grad.shape
    if not 3 <= len(shape) <= 5:
        raise InputError(f"out_grad has shape {shape}; expected [batch, *space, out] with 1 to 3 spatial dimensions")
    channels = shape[1 if channels_first else -1]
    return _transposed(lambda bias: _spread(bias, shape, channels_first), (channels,), out_grad)


def convolve(inputs: Forward | BackwardData | BackwardWeight, *, dtype: Any = np.float64, **options: Any) -> Array:
    """Runs a convolution or one of its backward passes, from a value that holds the operands.

    Args:
        inputs: A `Forward`, a `BackwardData` or a `BackwardWeight`.
        dtype: Only in `jaxref.ops.pure`: float64, which needs x64 mode, or float32.
        **options: `stride`, `padding`, `dilation`, `groups` and `channels_first`, as in `conv_forward`.

    Returns:
        The result of `conv_forward`, `conv_backward_data` or `conv_backward_weight`.
    """
    match inputs:
        case Forward(input, weight, bias):
            return conv_forward(input, weight, bias, dtype=dtype, **options)
        case BackwardData(out_grad, weight, input_shape):
            return conv_backward_data(out_grad, weight, input_shape, dtype=dtype, **options)
        case BackwardWeight(input, out_grad, weight_shape):
            return conv_backward_weight(input, out_grad, weight_shape, dtype=dtype, **options)
    raise InputError(f"inputs must be a Forward, BackwardData or BackwardWeight, not {type(inputs).__name__}")


@functools.partial(jax.jit, static_argnames="geometry")
def _correlate(input: Array, weight: Array, geometry: Geometry) -> Array:
    space = "DHW"[-len(geometry.stride) :]
    images, taps = (f"NC{space}", f"OI{space}") if geometry.channels_first else (f"N{space}C", f"O{space}I")
    return jax.lax.conv_general_dilated(
        input,
        weight,
        window_strides=geometry.stride,
        padding=geometry.padding,
        rhs_dilation=geometry.dilation,
        dimension_numbers=(images, taps, images),
        feature_group_count=geometry.groups,
        precision=HIGHEST,
    )


@functools.partial(jax.jit, static_argnames="geometry")
def _input_grad(out_grad: Array, weight: Array, geometry: Geometry) -> Array:
    return _transposed(lambda input: _correlate(input, weight, geometry), geometry.input_shape, out_grad)


@functools.partial(jax.jit, static_argnames="geometry")
def _weight_grad(input: Array, out_grad: Array, geometry: Geometry) -> Array:
    return _transposed(lambda weight: _correlate(input, weight, geometry), geometry.weight_shape, out_grad)


def _spread(bias: Array, shape: Shape, channels_first: bool) -> Array:
    return jax.lax.broadcast_in_dim(bias, shape, [1 if channels_first else len(shape) - 1])


def _transposed(linear: Callable[[Array], Array], argument_shape: Shape, out_grad: Array) -> Array:
    (gradient,) = jax.linear_transpose(linear, jax.ShapeDtypeStruct(argument_shape, out_grad.dtype))(out_grad)
    return gradient
