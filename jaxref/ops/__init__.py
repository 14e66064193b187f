"""References for single kernels: NumPy in, NumPy float64 out, whatever the caller's x64 flag is.

`jaxref.ops.pure` has the functions behind them, for use under `jit`, `vmap` and `grad`.
"""

from jaxref.ops import pure
from jaxref.ops.convolution_inputs import BackwardData, BackwardWeight, Forward
from jaxref.ops.operands import in_numpy

attention = in_numpy(pure.attention)
causal_conv = in_numpy(pure.causal_conv)
conv_backward_bias = in_numpy(pure.conv_backward_bias)
conv_backward_data = in_numpy(pure.conv_backward_data)
conv_backward_weight = in_numpy(pure.conv_backward_weight)
conv_forward = in_numpy(pure.conv_forward)
convolve = in_numpy(pure.convolve)
cross_entropy = in_numpy(pure.cross_entropy)
experts = in_numpy(pure.experts)
gated_activation = in_numpy(pure.gated_activation)
gated_delta_rule = in_numpy(pure.gated_delta_rule)
l2_norm = in_numpy(pure.l2_norm)
layer_norm = in_numpy(pure.layer_norm)
mamba2_scan = in_numpy(pure.mamba2_scan)
mul = in_numpy(pure.mul)
rms_norm = in_numpy(pure.rms_norm)
rope = in_numpy(pure.rope)

__all__ = ["BackwardData", "BackwardWeight", "Forward", "pure"]
__all__ += pure.__all__
