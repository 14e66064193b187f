"""A base with a skill merged in and the dead neurons removed, as a source of tensors that are made when read."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from jaxref.checkpoint.source import PLAIN_TYPES, Source, TensorInfo
from jaxref.checkpoint.writing import write_gguf
from jaxref.errors import InputError
from jaxref.loading.constants import with_constants
from jaxref.loading.exporting import write_for_transformers
from jaxref.loading.layout import lay_out, layer_prefix
from jaxref.loading.opening import Checkpoint
from jaxref.loading.placement import Placement
from jaxref.loading.resizing import COUNT, DRAFTS
from jaxref.loading.skill import Skill, SkillSource, by_tensor, described
from jaxref.loading.transformers_layout import widest
from jaxref.model_source import KINDS
from jaxref.spec import Spec
from jaxref_training.methods import neuron_shapes
from jaxref_training.settings import BakeSettings
from jaxref_training.widths import narrowed, own_settings, widths_of, with_settings

Q8_0_COLUMNS = 32


@dataclass(frozen=True)
class _Move:
    """One weight's way from a tensor of the base to a tensor of the export."""

    old: Placement
    new: Placement
    alive: np.ndarray | None  # None if the weight keeps its width
    by_column: bool  # which is where its neurons are

    def apply(self, stored: np.ndarray, tensors: dict[str, np.ndarray]) -> None:
        """`stored` may be packed, as long as only rows move."""
        row_axis = -2 if self.old.is_matrix else -1
        weight = stored.swapaxes(-1, -2) if self.old.transposed else stored
        weight = weight.take(self.old.rows.index(), axis=row_axis) if self.old.rows else weight
        if self.alive is not None:
            axis = -1 if self.by_column else row_axis
            weight = _compacted(weight, self.alive, axis, self.new.shape[axis])
        packed_shape = (*self.new.stored_shapes[0][:-1], weight.shape[-1])
        target = replace(self.new, stored_shapes=(packed_shape,)) if weight.dtype == np.uint8 else self.new
        target.write(weight, tensors)


def _compacted(weight: np.ndarray, alive: np.ndarray, axis: int, width: int) -> np.ndarray:
    """The live neurons in their order, then neurons of zeros. Each expert of a stack keeps its own."""
    shape = list(weight.shape)
    shape[axis] = width
    result = np.zeros(shape, weight.dtype)
    old, new = (np.moveaxis(array, axis, alive.ndim - 1) for array in (weight, result))
    for member in np.ndindex(alive.shape[:-1]):
        new[member][: alive[member].sum()] = old[member][alive[member]]
    return result


class Export(Source):
    """`settings` is the export's config or metadata, and `spec` what they describe."""

    def __init__(self, base: Checkpoint, skill: Skill, settings: BakeSettings) -> None:
        self._base, self._asked = base, (KINDS | {"q8_0": "Q8_0"}).get(settings.export_type)
        self._layout = lay_out(base.spec, base.source)
        self._merged = SkillSource(base.source, self._layout, skill)
        self._vectors = {name for _, _, at in self._layout if not at.is_matrix for name in at.names}
        self.notes: list[str] = []

        multiple = 1 if settings.recipe == "prune" else settings.width_multiple  # pruning has already met it
        changes = narrowed(base, skill.tensors, multiple, settings.widths == "per-layer")
        drafts = self._draft_tensors() if changes else set()
        if drafts:
            self.notes.append("The draft layers for speculative decoding are left out: they have the base's width.")
            changes |= dict.fromkeys(own_settings(base, DRAFTS), 0)
            changes |= dict.fromkeys(own_settings(base, COUNT), base.spec.layers)
        self.settings = with_settings(base, changes).settings
        if drafts and base.origin.location.is_gguf:
            self.settings = _without_draft_entries(self.settings, base.spec)
        self.spec = with_constants(described(base, self.settings), base.source)[0]

        # Without its packed name to go by, an MXFP4 weight takes the place that it has in an unquantised checkpoint.
        packed = {name for name in base.source.tensors if self._must_unpack(name) and name.endswith("_blocks")}
        kept = {name: info for name, info in base.source.tensors.items() if name not in drafts | packed}
        self.tensors = kept
        self._moves = self._plan_moves(skill)
        self.tensors = {name: self._info(name) for name in kept | self._moves}
        if any(map(self._must_unpack, base.source.tensors)):
            self.notes.append("The base's quantised tensors are written as plain floats.")

    def write(self, folder: Path, companions: dict[str, bytes], metadata: dict[str, Any]) -> None:
        """In the base's format: safetensors with the `companions` beside them, or a GGUF with more `metadata`."""
        base = self._base
        if base.origin.location.is_gguf:
            write_gguf(folder, self.settings | metadata, self, base.origin.location)
        else:
            write_for_transformers(folder, self.settings, self, base.spec, companions, base.source)

    def _draft_tensors(self) -> set[str]:
        spec, source = self._base.spec, self._base.source
        layers = [layer_prefix(spec, source, spec.layers + extra) for extra in range(spec.draft_layers)]
        return {name for name in source.tensors if name.startswith((*layers, "mtp.", "model.mtp."))}

    def _must_unpack(self, name: str) -> bool:
        """A config declares one quantisation for all its projections, so they cannot change type one by one."""
        return not self._base.origin.location.is_gguf and self._base.source.info(name).kind not in PLAIN_TYPES

    def _plan_moves(self, skill: Skill) -> dict[str, list[_Move]]:
        layout, moves = lay_out(self.spec, self, check=False), {}  # type: ignore[var-annotated]
        before, after = widths_of(self._base.spec), widths_of(self.spec)
        for layer, role, old in self._layout:
            if not isinstance(layer, int) or (neurons := old.declared.neurons) is None:
                continue
            new, part, alive = layout.blocks[layer][role], (layer, neurons), None
            if before[part] != after[part]:
                every = np.ones(neuron_shapes(self._base.spec, layer)[neurons], bool)
                alive = skill.tensors.get(f"{layer}.{neurons}mask", every)
            elif old.names == new.names:
                continue
            for (_, source, index), (name, target, _) in zip(by_tensor(old), by_tensor(new), strict=True):
                own = None if alive is None else alive[index]
                moves.setdefault(name, []).append(_Move(source, target, own, old.declared.by_column))
        return moves

    def _origin(self, name: str) -> str:
        return self._moves[name][0].old.names[0] if name in self._moves else name

    def _info(self, name: str) -> TensorInfo:
        moves, origin = self._moves.get(name, []), self._origin(name)
        stored = self._base.source.info(origin)
        shape, kind = moves[0].new.stored_shapes[0] if moves else stored.shape, stored.kind
        if origin in self._merged.trained:
            # Engines want vectors in float32. bfloat16 has too few digits for what a polish changes.
            kind = "F32" if origin in self._vectors else self._asked or ("F32" if kind in ("F32", "F64") else "F16")
        elif self._must_unpack(origin):
            kind = self._asked or ("BF16" if kind == "MXFP4" else "F16")
        elif kind not in PLAIN_TYPES and any(move.by_column for move in moves):
            kind = self._asked or "Q8_0"
        if kind == "Q8_0" and shape[-1] % Q8_0_COLUMNS:
            kind = "F16"
        if kind in PLAIN_TYPES:
            return widest(shape, {kind})
        columns, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        return TensorInfo(shape, kind, math.prod(shape) // columns * size)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        moves, origin, kind = self._moves.get(name, []), self._origin(name), self.info(name).kind
        cuts_blocks = kind not in PLAIN_TYPES and any(move.by_column for move in moves)
        keeps_bytes = kind == self._merged.info(origin).kind and not cuts_blocks
        tensor = self._merged.read(origin) if keeps_bytes else self._merged.values(origin)
        moved: dict[str, np.ndarray] = {}
        for move in moves:
            move.apply(tensor, moved)
        tensor = moved.get(name, tensor)
        tensor = tensor if keeps_bytes else _encoded(name, tensor, kind)
        return np.ascontiguousarray(tensor[start:stop]) if tensor.ndim else tensor


def _without_draft_entries(metadata: dict[str, Any], spec: Spec) -> dict[str, Any]:
    """llama.cpp wants a per-layer array to have exactly one entry a block."""
    prefix, blocks = f"{metadata['general.architecture']}.", spec.layers + spec.draft_layers
    return metadata | {
        key: value[: spec.layers]
        for key, value in metadata.items()
        if key.startswith(prefix) and ".rope." not in key and isinstance(value, list) and len(value) == blocks
    }


def _encoded(name: str, values: np.ndarray, kind: str) -> np.ndarray:
    # Q8_0 keeps a float16 scale for 127 steps.
    largest = {"F16": 65504.0, "Q8_0": 127 * 65504.0}.get(kind, math.inf)
    if np.abs(values).max() > largest:
        raise InputError(f"{name!r} has values too large for {kind}: run the command again with --export-type float32")
    if kind in PLAIN_TYPES:
        return values.astype(PLAIN_TYPES[kind])
    return gguf.quants.quantize(np.ascontiguousarray(values, np.float32), gguf.GGMLQuantizationType[kind])
