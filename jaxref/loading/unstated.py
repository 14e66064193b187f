"""What only a checkpoint's tensors can tell: whether its head is tied, and whether MLX has added 1 to its gains."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxref.architectures.registry import family_named
from jaxref.checkpoint.source import Source
from jaxref.errors import UnsupportedError
from jaxref.layers.declaration import with_each
from jaxref.loading.layout import end_names, rows_differ
from jaxref.spec import Norm, Spec

TIED = "tie_word_embeddings"
MLX_FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next")  # whose zero-centred gains mlx-lm's converter makes whole


def head_is_tied(config: Mapping[str, Any], spec: Spec, source: Source) -> bool:
    """transformers ties the two if the wrapper says so, unless both are stored and they differ."""
    family, inner = family_named(spec.family), config.get("text_config")
    if not inner or not family.wrapper_owns_head:
        return spec.head.tied
    outer_ties = bool(config.get(TIED, family.wrapper_ties_head))
    if outer_ties == bool(inner.get(TIED, family.defaults.get(TIED))):
        return spec.head.tied
    embedding, head = end_names(spec, source)
    if head not in source.tensors:
        return spec.head.tied or outer_ties
    return spec.head.tied and not _plainly_differ(source, head, embedding)


def _plainly_differ(source: Source, head: str, embedding: str) -> bool:
    """Opening reads a few rows at most. A pair that passes for equal is compared in full when it is loaded."""
    shape = source.info(head).shape
    if embedding not in source.tensors or source.info(embedding).shape != shape or len(shape) != 2:
        return False
    return rows_differ(source, head, embedding, range(0, shape[0], shape[0] // 4 + 1), 1)


def with_mlx_gains(spec: Spec, source: Source) -> Spec:
    """mlx-lm stores a convolution as [channels, taps, 1], and tells its own files by that."""
    shapes = (info.shape for name, info in source.tensors.items() if name.endswith("linear_attn.conv1d.weight"))
    if not any(len(shape) == 3 and shape[1] > shape[2] == 1 for shape in shapes):
        return spec
    if spec.family not in MLX_FAMILIES:
        raise UnsupportedError(f"the convolutions are in MLX's order, whose conventions for {spec.family} are unknown")

    def whole(part: Any) -> Any:
        return replace(part, offset=0.0) if isinstance(part, Norm) else part

    blocks = tuple(with_each(block, whole) for block in spec.blocks)
    note = "the convolutions are in MLX's order, so the norms' gains are taken to include their 1, as in mlx-lm"
    return replace(spec, blocks=blocks, head=with_each(spec.head, whole), notes=(*spec.notes, note))
