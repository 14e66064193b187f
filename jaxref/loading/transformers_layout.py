"""Undoes what mlx-lm's converter, and some quantisers, do to a checkpoint's layout, which transformers cannot read."""

import math
import re
from collections.abc import Callable

import numpy as np

from jaxref.checkpoint.source import PLAIN_TYPES, Source, TensorInfo
from jaxref.loading.adapter import NamesOnly
from jaxref.loading.layout import lay_out, layer_prefix, root_of
from jaxref.loading.placement import Placement
from jaxref.spec import Place, Spec

FOREIGN = re.compile(
    r"\.switch_mlp\.|\.embed_q\.|\.unembed_out\.|\.experts\.\w+_proj\.(weight|bias)|feed_forward\.experts\.\d+\.\w+_proj\."
)
MLX_ROOT = "language_model.model."
ROOTED_OTHERWISE = ("qwen", "gemma4")  # how the names begin of the families whose releases do not have that root
RELEASED_STACKED = ("qwen3_5_moe",)  # the families whose experts mlx-lm reads only as stacks


class InTransformersLayout(Source):
    """Tensors that are already in that layout pass through.

    `spec` is what the config describes. The gains are stored as `held` has them. A `wrapped` model is multimodal.
    """

    def __init__(self, source: Source, spec: Spec, held: Spec, *, wrapped: bool) -> None:
        self._source, self._latest = source, dict[str, np.ndarray]()
        old, self._renamed = lay_out(spec, source), _renaming(spec, source, wrapped)
        kept = [name for name in source.tensors if not FOREIGN.search(name)]
        if spec.family in RELEASED_STACKED and len(kept) < len(source.tensors):
            starts = (layer_prefix(spec, source, layer) for layer in range(spec.layers) if layer in spec.routers)
            kept += [f"{start}mlp.experts.{stack}" for start in starts for stack in ("gate_up_proj", "down_proj")]
        usual = lay_out(spec, NamesOnly(kept), check=False)
        # For each layer: where a weight is, where it goes, and what the writer has added to a gain.
        self._moves: dict[Place, list[tuple[Placement, Placement, float]]] = {}
        for layer, role, at in old:
            added = (at.declared.offset or 0) - (held.weights_of(layer)[role].offset or 0)
            is_reordered = at.names[0].endswith("linear_attn.conv1d.weight") and at.stored_shapes[0][1] != 1
            if added or is_reordered or FOREIGN.search(at.names[0]):
                self._moves.setdefault(layer, []).append((at, usual.of(layer)[role], added))
        gone = {name for moves in self._moves.values() for at, _, _ in moves for name in at.names}
        tensors = {name: info for name, info in source.tensors.items() if name not in gone}
        self._layer_of: dict[str, Place] = {}
        for layer, moves in self._moves.items():
            kinds: dict[str, set[str]] = {}
            for at, new, added in moves:
                for name, shape in zip(new.names, new.stored_shapes, strict=True):
                    kinds.setdefault(name, set()).update([at.kind(source), *["F32"] * bool(added)])
                    tensors[name], self._layer_of[name] = widest(shape, kinds[name]), layer
        self._old_names = {self._renamed(name): name for name in tensors}
        self.tensors = {name: tensors[old_name] for name, old_name in self._old_names.items()}

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        if (old_name := self._old_names[name]) not in self._layer_of:
            return self._source.read(old_name, start, stop)
        if old_name not in self._latest:  # a layer's tensors are asked for in turn
            self._latest = {}
            for at, new, added in self._moves[self._layer_of[old_name]]:
                weight = at.read(self._source)
                kind = self.info(self._renamed(new.names[0])).kind
                values = np.asarray(weight.data if at.is_matrix else weight).astype(PLAIN_TYPES[kind])
                new.write(values - added if added else values, self._latest)
        return np.ascontiguousarray(self._latest[old_name][start:stop])


def widest(shape: tuple[int, ...], kinds: set[str]) -> TensorInfo:
    """In a type that holds all these exactly."""
    kind = min(kinds) if len(kinds) == 1 else "F64" if "F64" in kinds else "F32"
    return TensorInfo(shape, kind, math.prod(shape) * np.dtype(PLAIN_TYPES[kind]).itemsize)


def _renaming(spec: Spec, source: Source, wrapped: bool) -> Callable[[str], str]:
    """mlx-lm puts the text model of every family that has a multimodal form under one root."""
    if root_of(spec, source) != MLX_ROOT or not spec.family.startswith(ROOTED_OTHERWISE):
        return lambda name: name
    root = "model.language_model." if wrapped else "model."
    return lambda name: (
        root + name.removeprefix(MLX_ROOT) if name.startswith(MLX_ROOT) else name.removeprefix("language_model.")
    )
