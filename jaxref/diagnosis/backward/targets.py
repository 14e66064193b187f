"""The user's gradients, each with the weights of the model that it is the gradient of."""

import difflib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxref.boundary.arrays import as_numpy
from jaxref.diagnosis.dumps.values import UNITS
from jaxref.errors import InputError
from jaxref.gradients import AttnGrads
from jaxref.layers.declaration import Use
from jaxref.loading.layout import Layout
from jaxref.spec import MainPlace, TowerLayer

ATTENTION_ROLES = {
    "wqkv": ("query", "key", "value"),
    "wo": ("output",),
    "gproj": ("output_gate",),
    "iln": ("mixer_norm",),
    "pln": ("ffn_norm",),
}
ByRole = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Target:
    name: str
    place: MainPlace
    roles: tuple[str, ...]
    given: np.ndarray
    arranged: Callable[[ByRole], np.ndarray]  # from the gradients of its place's weights to the user's layout
    one_expert: bool = False


def targets_of(layout: Layout, grads: Any) -> list[Target]:
    """In the order in which a backward pass reaches their layers: the head, each layer downwards, the embedding."""
    if not isinstance(grads, Mapping) or not grads:
        raise InputError("grads must be a dict, from tensor names to gradients or from layers to AttnGrads")
    holders: dict[str, list[tuple[MainPlace, str]]] = {}
    for place, role, placement in layout:
        if not isinstance(place, TowerLayer):  # which the loss does not pass through
            for name in placement.names:
                holders.setdefault(name, []).append((place, role))
    if layout.head_copy:
        holders[layout.head_copy] = [(None, "embedding")]
    targets: list[Target] = []
    for key, given in grads.items():
        if isinstance(given, AttnGrads):
            targets += _of_attention(layout, key, given)
        elif key in holders:
            targets += [] if given is None else [_of_tensor(layout, key, holders[key], given)]
        else:
            near = difflib.get_close_matches(str(key), holders, 1) or [next(iter(holders))]
            raise InputError(f"the model has no tensor {key!r}; the names are the checkpoint's, such as {near[0]!r}")

    def height(target: Target) -> int:
        if target.place is not None:
            return target.place
        return -1 if layout.outer[target.roles[0]].declared.use is Use.TABLE else len(layout.blocks)

    return sorted(targets, key=height, reverse=True)


def with_experts_together(targets: Sequence[Target]) -> list[Target]:
    """One expert's gradient can rest on a single token's route, so where routes are unknown a layer's are stacked."""
    groups: dict[Any, list[Target]] = {}
    for target in targets:
        groups.setdefault((target.place, target.roles) if target.one_expert else target.name, []).append(target)

    def stacked(group: list[Target]) -> Target:
        name, given = f"{group[0].name} and its like", np.stack([each.given for each in group])
        return replace(
            group[0], name=name, given=given, arranged=lambda found: np.stack([t.arranged(found) for t in group])
        )

    return [stacked(group) if len(group) > 1 else group[0] for group in groups.values()]


def _of_tensor(layout: Layout, name: str, holders: list[tuple[MainPlace, str]], given: Any) -> Target:
    place, roles = holders[0][0], tuple(role for _, role in holders)
    first = layout.of(place)[roles[0]]
    stored = first.names[0] if name == layout.head_copy else name

    def arranged(found: ByRole) -> np.ndarray:
        tensors: dict[str, np.ndarray] = {}
        for role in roles:
            layout.of(place)[role].write(found[role], tensors)
        return tensors[stored]

    given = _gradient(name, given, first.stored_shapes[first.names.index(stored)])
    return Target(name, place, roles, given, arranged, first.per_member)


def _of_attention(layout: Layout, layer: Any, given: AttnGrads) -> Iterator[Target]:
    if not isinstance(layer, int | np.integer) or not 0 <= layer < len(layout.blocks):
        raise InputError(
            f"an AttnGrads belongs under its layer's number, from 0 to {len(layout.blocks) - 1}: {layer!r}"
        )
    placements = layout.blocks[layer]
    for field, roles in ATTENTION_ROLES.items():
        if (array := getattr(given, field)) is None:
            continue
        if missing := [role for role in roles if role not in placements]:
            raise InputError(f"layer {layer} has no {missing[0]} weight, so its AttnGrads cannot have {field}")
        shapes = [placements[role].shape for role in roles]
        array = _gradient(f"layer {layer}'s {field}", array, (sum(shape[0] for shape in shapes), *shapes[0][1:]))
        # The parts of wqkv are judged apart, since the values' gradient is often far larger than the others.
        for role, part in zip(roles, np.split(array, np.cumsum([shape[0] for shape in shapes])[:-1]), strict=True):
            name = f"{layer}.{field}" + f".{role}" * (len(roles) > 1)
            yield Target(name, int(layer), (role,), part, operator.itemgetter(role))


def _gradient(name: str, given: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = as_numpy(name, given)
    if array.dtype.name not in UNITS:
        raise InputError(f"the gradient of {name} must be floats of 16, 32 or 64 bits, not {array.dtype}")
    if array.shape != shape:
        raise InputError(f"the gradient of {name} has the shape {array.shape}, but the tensor has {shape}")
    return array
