"""The kernel references as pure JAX functions, safe under `jit`, `vmap` and `grad`.

Each computes in its `dtype` argument, float64 by default, and raises if that needs x64 mode and the mode is off. The
operands' own types cannot decide this: with x64 off, `jit` narrows float64 arguments before a function sees them.
"""

from jaxref.ops.pure.convolution import (
    conv_backward_bias,
    conv_backward_data,
    conv_backward_weight,
    conv_forward,
    convolve,
)
from jaxref.ops.pure.mixers import attention, gated_delta_rule
from jaxref.ops.pure.product import mul

__all__ = [
    "attention",
    "conv_backward_bias",
    "conv_backward_data",
    "conv_backward_weight",
    "conv_forward",
    "convolve",
    "gated_delta_rule",
    "mul",
]
