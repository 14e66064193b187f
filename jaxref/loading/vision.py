"""Finds a vision tower's weights among a model's tensors, and reads them once an image needs them."""

import functools
import re
from typing import Any

import jax

from jaxref.architectures import tower_family
from jaxref.architectures.family import Names, Stored
from jaxref.architectures.vision import TOWERS
from jaxref.checkpoint.source import Source
from jaxref.errors import CheckpointError, InputError, UnsupportedError
from jaxref.layers.linear import BOUNDS
from jaxref.loading.layout import place_all, within
from jaxref.loading.placement import Placement, read_weights
from jaxref.spec import ENDS, VISION, Spec, Tower, TowerLayer, Vision
from jaxref.weights.matrix import Weights

TowerLayout = dict[TowerLayer, dict[str, Placement]]
OF_A_TOWER = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector|embed_vision)\.|v\.|mm\.(?!a\.)")
# SigLIP's own head, mergers for blocks that there are not, and llama.cpp's copy of a row of the embedding.
IDLE = re.compile(r"\.head\.|\.deepstack_merger_list\.|inv_freq$|\.position_ids$|^v\.token_embd\.img_break")


def vision_of(spec: Spec) -> Vision:
    if spec.vision is None:
        hint = ", unless its mmproj is named" * (spec.format == "gguf")
        raise InputError(f"this {spec.family} model reads no images{hint}")
    if spec.vision.refusal:
        raise UnsupportedError(spec.vision.refusal)
    return spec.vision


def tower_of(spec: Spec) -> Tower:
    if (vision := vision_of(spec)).tower is None:
        raise UnsupportedError(f"the vision tower cannot be run: {vision.absence}")
    return vision.tower


def lay_out_tower(spec: Spec, source: Source, *, check: bool = True) -> TowerLayout:
    """As `lay_out`."""
    tower, family, gguf = tower_of(spec), TOWERS[vision_of(spec).family], spec.format == "gguf"
    roots, stacks = (("",), ("v.blk",)) if gguf else (family.roots, family.layers)

    def placed(layer: int) -> dict[str, Placement]:
        if layer == ENDS:
            names, prefixes = family.end_names(tower.ends, gguf), list(roots)
        else:
            names = (tower_family.gguf_names if gguf else family.names)(tower.blocks[layer])
            prefixes = [f"{root}{stack}.{layer}." for root in roots for stack in stacks]
        found: Names = {role: [within(each, at) for each in prefixes for at in own] for role, own in names.items()}
        found |= {role: [name] for at, role, name in tower.tensors if at == layer}
        return place_all(spec.weights_of(TowerLayer(VISION, layer)), found | _bounds(found, gguf), "", source, check)

    layout = {TowerLayer(VISION, layer): placed(layer) for layer in (ENDS, *range(len(tower.blocks)))}
    used = {name for part in layout.values() for at in part.values() for name in at.names}
    surplus = [name for name in source.tensors if OF_A_TOWER.match(name) and not (name in used or IDLE.search(name))]
    if check and surplus:
        raise CheckpointError(f"a vision tower with these settings does not use the tensor {surplus[0]!r}")
    return layout


def _bounds(names: Names, gguf: bool) -> Names:
    """Where those of each matrix would be, if it had any."""

    def beside(matrix: Stored | str, bound: str) -> Stored:
        module = within("", matrix).name.removesuffix(".weight").removesuffix(".linear")
        return Stored(f"{module}.{bound}", shape=(1,) * gguf)

    return {f"{role}_{bound}": [beside(at, bound) for at in own] for role, own in names.items() for bound in BOUNDS}


@jax.tree_util.register_pytree_node_class
class UnreadTower:
    """A tower that is still in its files. Each part is read when it is first asked for.

    As a pytree it is empty, and it comes back from `jit` or `jax.tree.map` without its files. So no compiled program
    can hand one model's tower to another.
    """

    def __init__(self, spec: Spec | None = None, source: Source | None = None, *, keeps: bool = True) -> None:
        self._spec, self._source, self._keeps, self._read = spec, source, keeps, dict[TowerLayer, Weights]()

    @functools.cached_property
    def layout(self) -> TowerLayout:
        if self._spec is None or self._source is None:
            raise InputError(
                "this Model was copied without its vision tower, as by jit or jax.tree.map: "
                "call model.with_vision() before that"
            )
        tower_of(self._spec)
        if self._source.unapplied:
            name = min(self._source.unapplied)
            raise UnsupportedError(f"the adapter changes the vision tower's {name!r}, and that is not computed")
        return lay_out_tower(self._spec, self._files)

    @property
    def _files(self) -> Source:
        assert self._source
        return self._source.mmproj or self._source

    def __getitem__(self, place: TowerLayer) -> Weights:
        if (weights := self._read.get(place)) is None:
            with jax.enable_x64(True), jax.ensure_compile_time_eval():
                weights = jax.device_put(read_weights(self.layout[place], self._files))
        return self._read.setdefault(place, weights) if self._keeps else weights

    def streamed(self) -> "UnreadTower":
        """The same, for a run on a budget: it keeps no part once that has been used."""
        return UnreadTower(self._spec, self._source, keeps=False)

    def tree_flatten(self) -> tuple[tuple[()], None]:
        return (), None

    @classmethod
    def tree_unflatten(cls, *_: Any) -> "UnreadTower":
        return cls()

    def __reduce__(self) -> tuple[Any, ...]:
        return UnreadTower, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "UnreadTower":
        return self
