"""References for single kernels: NumPy in, NumPy float64 out, whatever the caller's x64 flag is.

`jaxref.ops.pure` has the functions behind them, for use under `jit`, `vmap` and `grad`.
"""

from jaxref.ops import pure
from jaxref.ops.convolution import conv_backward_bias, conv_backward_data, conv_backward_weight, conv_forward, convolve
from jaxref.ops.convolution_inputs import BackwardData, BackwardWeight, Forward
from jaxref.ops.mixers import attention, gated_delta_rule
from jaxref.ops.product import mul

__all__ = [
    "BackwardData",
    "BackwardWeight",
    "Forward",
    "attention",
    "conv_backward_bias",
    "conv_backward_data",
    "conv_backward_weight",
    "conv_forward",
    "convolve",
    "gated_delta_rule",
    "mul",
    "pure",
]
