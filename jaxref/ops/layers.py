"""Norms, rope, gated activations, experts and cross-entropy, in NumPy float64."""

from jaxref.ops import pure
from jaxref.ops.operands import in_numpy

rms_norm = in_numpy(pure.rms_norm)
layer_norm = in_numpy(pure.layer_norm)
l2_norm = in_numpy(pure.l2_norm)
rope = in_numpy(pure.rope)
gated_activation = in_numpy(pure.gated_activation)
experts = in_numpy(pure.experts)
cross_entropy = in_numpy(pure.cross_entropy)
