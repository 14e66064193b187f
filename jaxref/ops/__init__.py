"""References for single kernels: NumPy in, NumPy float64 out, whatever the caller's x64 flag is.

`jaxref.ops.pure` has the functions behind them, for use under `jit`, `vmap` and `grad`.
"""

from jaxref.ops import pure
from jaxref.ops.convolution import conv_backward_bias, conv_backward_data, conv_backward_weight, conv_forward, convolve
from jaxref.ops.convolution_inputs import BackwardData, BackwardWeight, Forward
from jaxref.ops.layers import cross_entropy, experts, gated_activation, l2_norm, layer_norm, rms_norm, rope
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
    "cross_entropy",
    "experts",
    "gated_activation",
    "gated_delta_rule",
    "l2_norm",
    "layer_norm",
    "mul",
    "pure",
    "rms_norm",
    "rope",
]
