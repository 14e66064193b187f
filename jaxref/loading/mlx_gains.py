"""mlx-lm's converter adds the 1 to the zero-centred gains of Qwen's hybrids, and says so nowhere."""

from dataclasses import replace
from typing import Any

from jaxref.checkpoint.source import Source
from jaxref.errors import UnsupportedError
from jaxref.layers.declaration import with_each
from jaxref.spec import Norm, Spec

CONVERTED_FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next")


def with_mlx_gains(spec: Spec, source: Source) -> Spec:
    """It also stores a convolution as [channels, taps, 1], and tells its own files by that."""
    shapes = (info.shape for name, info in source.tensors.items() if name.endswith("linear_attn.conv1d.weight"))
    if not any(len(shape) == 3 and shape[1] > shape[2] == 1 for shape in shapes):
        return spec
    if spec.family not in CONVERTED_FAMILIES:
        raise UnsupportedError(f"the convolutions are in MLX's order, whose conventions for {spec.family} are unknown")

    def whole(part: Any) -> Any:
        return replace(part, offset=0.0) if isinstance(part, Norm) else part

    blocks = tuple(with_each(block, whole) for block in spec.blocks)
    note = "the convolutions are in MLX's order, so the norms' gains are taken to include their 1, as in mlx-lm"
    return replace(spec, blocks=blocks, head=with_each(spec.head, whole), notes=(*spec.notes, note))
