"""Lays a LoRA over a base, unmerged: each adapted matrix keeps its stored values, and gains a low-rank term.

An adapter names transformers' modules. They lead to roles, and the roles to the base's tensors, whatever its format.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.architectures.names import UNUSED
from jaxref.architectures.registry import family_named
from jaxref.checkpoint.folders import Folder
from jaxref.checkpoint.source import Source, TensorInfo
from jaxref.errors import CheckpointError, UnsupportedError
from jaxref.loading.adapter_coverage import covered, stacks_of
from jaxref.loading.layout import Layout, check_tied_copy, frame_of, lay_out
from jaxref.loading.peft_files import ADAPTER_CONFIG, Factors, read_factors
from jaxref.loading.peft_targets import Targets
from jaxref.loading.placement import Placement
from jaxref.loading.vision import OF_A_TOWER
from jaxref.spec import Place, Spec
from jaxref.weights.matrix import LowRank

FIRST_EXPERT = re.compile(r"\.experts\.\d+\.")


class AdaptedSource(Source):
    """The base's tensors, unchanged. `aliases` gives a tied tensor its second name."""

    def __init__(self, base: Source, aliases: Mapping[str, str]) -> None:
        self._base, self._aliases = base, aliases
        self.tensors = {**base.tensors, **{alias: base.info(name) for alias, name in aliases.items()}}

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        return self._base.read(self._aliases.get(name, name), start, stop)

    def values(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        return self._base.values(self._aliases.get(name, name), start, stop)


class NamesOnly(Source):
    """Tensors that have only names. Each is so long that a table needs no second shard."""

    INFO = TensorInfo((1 << 62, 1), "F32", 0)

    def __init__(self, names: Iterable[str]) -> None:
        self.tensors = dict.fromkeys(names, self.INFO)

    def info(self, name: str) -> TensorInfo:
        return self.INFO

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        raise CheckpointError(f"the tensor {name!r} has only a name")


def takes_adapters(spec: Spec) -> bool:
    return spec.format != "gguf" or not family_named(spec.family).gguf_scales_weights


def with_adapter(
    spec: Spec, base: Source, folder: Folder, config: dict[str, Any], model_type: str
) -> tuple[Spec, Source]:
    """A tied head becomes a matrix of its own if it or the embedding is adapted, since the other then is not."""
    if not takes_adapters(spec):
        raise UnsupportedError(
            f"a {spec.family} GGUF has its multipliers in its weights, so the adapter {folder} does not fit it: "
            "use the safetensors base"
        )
    targets = Targets(config, f"{folder}/{ADAPTER_CONFIG}", model_type)
    stored, copies = read_factors(folder, config, targets, stacks_of(spec))
    named = modules_layout(spec, stored.keys() | copies.keys())
    wanted = covered(spec, named, lay_out(spec, base), targets, stored, str(folder))
    factors = {name: as_peft_sees(spec, each) for name, each in stored.items() if name in wanted}
    if idle := sorted(stored.keys() - wanted):
        more = f" and {len(idle) - 1} more" if idle[1:] else ""
        note = f"as in PEFT, the adapter's factors for {idle[0]!r}{more} are not applied: its config leaves them out"
        spec = replace(spec, notes=(*spec.notes, note))
    aliases = {}
    if spec.head.tied and any(named.outer[role].names[0] in factors for role in ("embedding", "head")):
        check_tied_copy(tied := lay_out(spec, base), base)
        spec = _untied(spec)
        ends = (lay_out(spec, base, check=False).outer[role].names[0] for role in ("embedding", "head"))
        aliases = {name: tied.outer["embedding"].names[0] for name in ends if name not in base.tensors}
    source = AdaptedSource(base, aliases)
    layout, unused, terms = lay_out(spec, source), {*factors, *copies}, {}
    for layer, role, module in named:
        own = layout.of(layer).get(role) or layout.outer["embedding"]
        if (
            layer is None
            and module.names[0] in copies
            and np.array_equal(copies[module.names[0]], source.values(own.names[0]))
        ):
            unused.discard(module.names[0])
        if module.is_matrix and not module.sharded and not factors.keys().isdisjoint(module.names):
            term = _in_order_of_base(_term(module, factors, str(folder)), spec, layer, role, own)
            terms[own.key] = LowRank(_narrowed(term.down), _narrowed(term.up))
            unused -= set(module.names) - copies.keys()
    if unused := {name for name in unused if not UNUSED.fullmatch(name)}:
        if (name := min(unused)) in copies:
            raise UnsupportedError(f"the adapter {folder} brings its own {name!r}, and only LoRA factors are computed")
        raise CheckpointError(f"the adapter {folder} changes {name!r}, which is no matrix of this {spec.family} model")
    source.low_rank, source.unapplied = terms, frozenset(filter(OF_A_TOWER.match, {*factors, *copies}))
    return spec, source


def modules_layout(spec: Spec, names: Iterable[str]) -> Layout:
    """Where each weight lies among transformers' modules. Where it has several places, those in `names` win."""
    names, frame = list(names), frame_of(spec)
    starts = {root: tuple(f"{root}{part}." for part in (frame.layers, *frame.embeddings)) for root in frame.roots}
    root = next((root for root in starts if any(name.startswith(starts[root]) for name in names)), frame.roots[0])
    # One expert that is adapted shows how all are stored.
    firsts = [FIRST_EXPERT.sub(".experts.0.", name) for name in names]
    present = NamesOnly([*names, *firsts, f"{root}{frame.embeddings[0]}.weight"])
    return lay_out(replace(_untied(spec), format="safetensors"), present, check=False)


def as_peft_sees(spec: Spec, term: Factors) -> Factors:
    """PEFT does not know that Llama 4's experts are stored transposed, so it swaps their factors. So does this."""
    swaps = family_named(spec.family).peft_swaps_experts and term.up.ndim == 3
    return Factors(term.up.swapaxes(1, 2), term.down.swapaxes(1, 2)) if swaps else term


def stored_order(spec: Spec, layer: Place, role: str, at: Placement) -> tuple[np.ndarray, np.ndarray]:
    """For each row and each column that transformers has, the base's. GGUF's converter reorders some."""
    rows, columns = at.shape[-2:]
    if (
        spec.format != "gguf"
        or not isinstance(layer, int)
        or len(at.shape) > 2
        or family_named(spec.family).pairs_neighbours
    ):
        return np.arange(rows), np.arange(columns)
    owners = [each.layer for each in spec.blocks[layer].sublayers if each.name == at.declared.sublayer]
    indices = np.broadcast_arrays(np.arange(rows, dtype=np.int32)[:, None], np.arange(columns, dtype=np.int32))
    by_row, by_column = (owners[0].in_common_form(role, each) if owners else each for each in indices)
    return by_row[:, 0], by_column[0]


def _untied(spec: Spec) -> Spec:
    return replace(spec, head=replace(spec.head, tied=False))


def _in_order_of_base(term: Factors, spec: Spec, layer: Place, role: str, at: Placement) -> Factors:
    rows, columns = stored_order(spec, layer, role, at)
    return Factors(term.down[..., np.argsort(columns)], term.up[..., np.argsort(rows), :])


def _term(at: Placement, factors: Mapping[str, Factors], folder: str) -> Factors:
    """The factors of the modules, arranged as `Placement.read` arranges their weights."""
    for name, stored in zip(at.names, at.stored_shapes, strict=True):
        if each := factors.get(name):
            needed = (*stored[:-2], stored[-1], stored[-2]) if at.transposed else stored
            if (found := (*each.up.shape[:-1], each.down.shape[-1])) != needed:
                raise CheckpointError(
                    f"the adapter {folder} is for another base: its {name!r} is {found}, not {needed}"
                )
    if at.per_member:
        rank = max(len(factors[name].down) for name in at.names if name in factors)
        down, up = np.zeros((len(at.names), rank, at.shape[-1])), np.zeros((*at.shape[:-1], rank))
        for member, name in enumerate(at.names):
            if each := factors.get(name):
                down[member, : len(each.down)], up[member, :, : len(each.down)] = each.down, each.up
        return Factors(down, up)
    down, up = factors[at.names[0]].down, factors[at.names[0]].up
    up = up.take(at.rows.index(), axis=-2) if at.rows else up
    if up.ndim == len(at.shape):
        return Factors(down, up)
    # One module holds a matrix for each head.
    down, up = np.broadcast_to(down, (at.shape[0], *down.shape)), up.reshape(at.shape[0], -1, len(down))
    return Factors(up.swapaxes(1, 2), down.swapaxes(1, 2)) if at.transposed_by_head else Factors(down, up)


def _narrowed(factor: np.ndarray) -> Any:
    """To float32, if that changes no value."""
    with np.errstate(over="ignore"):
        narrow = factor.astype(np.float32, order="C")
    return narrow if np.array_equal(narrow, factor) else np.ascontiguousarray(factor)
