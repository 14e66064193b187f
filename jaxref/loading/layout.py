"""Matches the weights that a spec needs to the tensors that a source has. Every tensor must be accounted for."""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxref.architectures import names as usual
from jaxref.architectures.family import Frame, Names, Stored
from jaxref.architectures.registry import family_named
from jaxref.checkpoint.source import PLAIN_TYPES, Source, can_decode
from jaxref.errors import CheckpointError, UnsupportedError
from jaxref.layers.declaration import Weight
from jaxref.loading.placement import Placement
from jaxref.spec import ENDS, Place, Spec, TowerLayer, tower_places
from jaxref.weights.matrix import FLOAT_KINDS

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    outer: dict[str, Placement]
    blocks: tuple[dict[str, Placement], ...]
    head_copy: str | None = None  # a tied head that was saved a second time
    towers: dict[TowerLayer, dict[str, Placement]] = field(default_factory=dict)

    @property
    def places(self) -> tuple[Place, ...]:
        return None, *range(len(self.blocks)), *self.towers

    def of(self, place: Place) -> dict[str, Placement]:
        if isinstance(place, TowerLayer):
            return self.towers[place]
        return self.outer if place is None else self.blocks[place]

    def __iter__(self) -> Iterator[tuple[Place, str, Placement]]:
        return ((place, role, placement) for place in self.places for role, placement in self.of(place).items())

    @functools.cached_property
    def _hash(self) -> int:
        return hash(tuple(self))

    def __hash__(self) -> int:
        return self._hash


def frame_of(spec: Spec) -> Frame:
    return family_named(spec.family).frame


def root_of(spec: Spec, source: Source) -> str:
    if spec.format == "gguf":
        return ""
    frame = frame_of(spec)
    found = (root for root in frame.roots for name in frame.embeddings if f"{root}{name}.weight" in source.tensors)
    return next(found, frame.roots[0])


def end_names(spec: Spec, source: Source) -> tuple[str, str]:
    """The embedding's tensor and the head's, whether or not they are stored."""
    if spec.format == "gguf":
        return "token_embd.weight", "output.weight"

    def stored(prefix: str, modules: tuple[str, ...]) -> str:
        names = [f"{prefix}{module}.weight" for module in modules]
        return next((name for name in names if name in source.tensors), names[0])

    frame, root = frame_of(spec), root_of(spec, source)
    wrapper = root.removesuffix("model.") if root.endswith(".model.") else ""
    return stored(root, frame.embeddings), stored(wrapper, frame.heads)


def layer_prefix(spec: Spec, source: Source, layer: Place) -> str:
    if isinstance(layer, TowerLayer):
        return tower_places(spec)[layer]
    if spec.format == "gguf":
        return f"blk.{layer}."
    frame, root = frame_of(spec), root_of(spec, source)
    renamed = frame.saved_layers and f"{root}{frame.saved_layers}.0.input_layernorm.weight" in source.tensors
    return f"{root}{frame.saved_layers if renamed else frame.layers}.{layer}."


def lay_out(spec: Spec, source: Source, *, check: bool = True) -> Layout:
    """Without `check`, a weight that is absent takes its first place: the layout of a checkpoint yet to be written."""
    root, (embedding, head) = root_of(spec, source), end_names(spec, source)
    # Some writers keep a tied pair under the head's name.
    ends: Names = {"head": [head], "embedding": [embedding, head] if spec.head.tied else [embedding]}
    outer = place_all(spec.weights_of(None), usual.combined(_outer_names(spec, root), ends), "", source, check)

    def of_block(place: Place) -> dict[str, Placement]:
        names = _tower_names(spec, place) if isinstance(place, TowerLayer) else _block_names(spec, spec.part(place))
        return place_all(spec.weights_of(place), names, layer_prefix(spec, source, place), source, check)

    blocks, towers = tuple(map(of_block, spec.places())), {place: of_block(place) for place in tower_places(spec)}
    copied = spec.head.tied and head in source.tensors and head not in outer["embedding"].names
    return Layout(outer, blocks, head if copied else None, towers)


def _outer_names(spec: Spec, root: str) -> Names:
    frame, mixer = frame_of(spec), "hyper_connection_mixer."
    if spec.format == "gguf":
        return usual.combined(frame.gguf_names, usual.weights(norm="output_norm", position_embedding="position_embd"))
    plain = usual.weights(
        norm=f"{mixer}hc_norm" if spec.head.hyper else "norm",
        mix_down=f"{mixer}input_mix_weight_down",
        mix_up=f"{mixer}input_mix_weight_up",
    )
    return {role: [within(root, at) for at in places] for role, places in usual.combined(frame.names, plain).items()}


def within(prefix: str, place: Stored | str) -> Stored:
    place = Stored(place) if isinstance(place, str) else place
    return place if place.outside else replace(place, name=prefix + place.name)


def _tower_names(spec: Spec, place: TowerLayer) -> Names:
    tower = next(each for each in spec.towers if each.name == place.tower)
    stated: Names = {role: [Stored(name, outside=True)] for layer, role, name in tower.tensors if layer == place.layer}
    if place.layer == ENDS:
        return stated
    family, format = tower.stored_as or (spec.family, spec.format)
    return _block_names(replace(spec, family=family, format=format), spec.part(place)) | stated


def _block_names(spec: Spec, block: Any) -> Names:
    family = family_named(spec.family)
    if spec.format == "gguf":
        return usual.combined(family.gguf_names(block), usual.gguf_names(block))
    own, others = family.names(block), usual.safetensors_names(block)
    # A family may give one norm's usual name to another, which must then not stand in for a missing tensor.
    taken = [place for role, places in own.items() if role.endswith("_norm") for place in places]
    free = {role: [place for place in others[role] if place not in taken] for role in others.keys() & own.keys()}
    return usual.combined(own, others | free)


def place_all(
    weights: dict[str, Weight], names: Names, prefix: str, source: Source, check: bool
) -> dict[str, Placement]:
    def places(role: str) -> list[Stored]:
        if role not in names and role.endswith("_bias"):
            return [_bias_of(matrix) for matrix in places(role.removesuffix("_bias"))]
        if role not in names:
            raise UnsupportedError(f"this spec needs a weight for {role!r}, which its family has no tensor for")
        return [Stored(place) if isinstance(place, str) else place for place in names[role]]

    def chosen(role: str) -> Stored:
        candidates = [within(prefix, place) for place in places(role)]
        present = (place for place in candidates if _first_name(place) in source.tensors)
        # Where nothing is present, the error should name the tensor that this checkpoint's neighbours suggest.
        return next(present, None) or max(candidates, key=lambda place: _kinship(place, source) if check else 0)

    return {role: _placement(chosen(role), weight, source, check) for role, weight in weights.items()}


def _first_name(place: Stored) -> str:
    return place.name.format(expert=0, shard=place.shards[0] if place.shards else 0)


def _kinship(place: Stored, source: Source) -> bool:
    """Whether another layer, or another expert, is stored in this way."""
    pattern = re.compile(re.sub(r"\d+", r"\\d+", re.escape(_first_name(place))))
    kin = (info for name, info in source.tensors.items() if pattern.fullmatch(name))
    return any(place.rows is None or place.rows.total in info.shape for info in kin)


def _bias_of(matrix: Stored) -> Stored:
    name = matrix.name.removesuffix("_blocks")
    return Stored(name.removesuffix("weight") + "bias" if name.endswith(".weight") else f"{name}_bias", matrix.rows)


def _placement(place: Stored, weight: Weight, source: Source, check: bool) -> Placement:
    per_member, sharded = "{expert}" in place.name, "{shard}" in place.name
    stored = list(weight.shape[1:] if per_member else weight.shape)
    if place.rows:
        stored[-2 if weight.is_matrix else -1] = place.rows.total
    if place.maybe_transposed and (found := source.tensors.get(place.name)) and found.shape != tuple(stored):
        place = replace(place, transposed=found.shape == (*stored[:-2], stored[-1], stored[-2]))
    if place.transposed:
        stored[-2:] = stored[-1], stored[-2]
    if place.depthwise:
        in_mlx_order = place.name in source.tensors and source.tensors[place.name].shape == (*stored, 1)
        stored.insert(2 if in_mlx_order and place.name.endswith("linear_attn.conv1d.weight") else 1, 1)
    expected = tuple(stored) if place.shape is None else place.shape
    if place.squeezable and place.name in source.tensors:
        while len(source.tensors[place.name].shape) < len(expected) and expected[:1] == (1,):
            expected = expected[1:]
    if place.shard_rows:
        names, shapes = _pieces(place, expected, source)
    elif sharded:
        names, shapes = _shards(place, expected, source)
    else:
        names = tuple(place.name.format(expert=expert) for expert in range(weight.shape[0] if per_member else 1))
        shapes = (expected,) * len(names)
    arrangement = place.rows, place.transposed, place.transposed_by_head, per_member, sharded
    placement = Placement(names, shapes, weight.shape, weight, *arrangement)
    if check:
        for name, stored_shape in zip(names, shapes, strict=True):
            require_tensor(source, name, stored_shape)
        placement.kind(source)
        placement.asks(source)
    return placement


def _pieces(place: Stored, whole: Shape, source: Source) -> tuple[tuple[str, ...], tuple[Shape, ...]]:
    """transformers joins them and saves equal parts, so any sizes that add up will do. GGUF puts an axis in front."""
    names = tuple(place.name.format(shard=label) for label in place.shards)
    found = [source.tensors[name].shape if name in source.tensors else () for name in names]
    counts = [shape[-len(whole)] if len(shape) >= len(whole) else 0 for shape in found]
    counts = counts if all(counts) and sum(counts) == whole[0] else list(place.shard_rows)
    leading = (1,) * (len(found[0]) > len(whole))
    return names, tuple((*leading, count, *whole[1:]) for count in counts)


def _shards(place: Stored, whole: Shape, source: Source) -> tuple[tuple[str, ...], tuple[Shape, ...]]:
    names, shapes, rows = [], [], 0
    for name in (place.name.format(shard=shard) for shard in place.shards or itertools.count()):
        if rows >= whole[0]:
            break
        found = source.info(name).shape
        names.append(name)
        shapes.append((min(max(found[0] if found else 1, 1), whole[0] - rows), *whole[1:]))
        rows += shapes[-1][0]
    if rows < whole[0]:
        raise CheckpointError(f"the tensors {', '.join(map(repr, names))} have {rows} rows, but should have {whole[0]}")
    return tuple(names), tuple(shapes)


def require_tensor(source: Source, name: str, shape: Shape, kinds: tuple[str, ...] = FLOAT_KINDS) -> None:
    info = source.info(name)
    if info.kind not in kinds and (info.kind in PLAIN_TYPES or not can_decode(info.kind)):
        raise UnsupportedError(f"the tensor {name!r} has the type {info.kind}, which is not handled for it")
    if info.shape != shape:
        raise CheckpointError(f"the tensor {name!r} has the shape {info.shape}, but the model needs {shape}")


def refuse_surplus(spec: Spec, source: Source, layout: Layout, tables: set[str]) -> None:
    used = {name for _, _, placement in layout for name in placement.names} | {layout.head_copy, *tables}
    surplus = [name for name in source.tensors if not (name in used or usual.UNUSED.fullmatch(name))]
    surplus = [name for name in surplus if not name.endswith(frame_of(spec).buffers)]
    leftovers = enumerate(map(family_named(spec.family).leftovers, spec.blocks))
    idle = tuple(layer_prefix(spec, source, layer) + start for layer, starts in leftovers for start in starts)
    surplus = [name for name in surplus if not name.startswith(idle)]
    drafts = tuple(layer_prefix(spec, source, spec.layers + extra) for extra in range(spec.draft_layers))
    if any(name.startswith(drafts) and usual.DRAFT_MARK.search(name) for name in surplus):
        surplus = [name for name in surplus if not name.startswith(drafts)]
    # With no shared expert, transformers still saves its matrices, which are empty.
    surplus = [name for name in surplus if source.tensors[name].nbytes or ".shared_experts." not in name]
    if surplus:
        more = f" and {len(surplus) - 3} more" if len(surplus) > 3 else ""
        raise CheckpointError(
            f"surplus tensors, which a {spec.family} model with these settings does not use: "
            f"{', '.join(map(repr, surplus[:3]))}{more}"
        )


def rows_differ(source: Source, one: str, other: str, starts: range, count: int) -> bool:
    pairs = ((source.values(one, at, at + count), source.values(other, at, at + count)) for at in starts)
    return not all(np.array_equal(*pair, equal_nan=True) for pair in pairs)


def check_tied_copy(layout: Layout, source: Source) -> None:
    """Engines disagree on which to use when a tied head is stored and differs from the embedding."""
    if layout.head_copy is None:
        return
    (embedding,), (vocab, width) = layout.outer["embedding"].names, layout.outer["embedding"].shape
    copy, step = layout.head_copy, max(1, (1 << 20) // width)
    if source.info(copy).shape != (vocab, width) or rows_differ(source, embedding, copy, range(0, vocab, step), step):
        raise CheckpointError(
            f"tie_word_embeddings is true, but {layout.head_copy!r} differs from {embedding!r}: "
            "to use that head, set it to false, in the config or as an override"
        )
