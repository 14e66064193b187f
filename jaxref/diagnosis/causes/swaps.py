"""Weights that have changed places: a feed-forward layer's gate and up, or two experts."""

import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from jaxref.diagnosis.causes.hypotheses import Hypothesis, Part, Proposal, Variants
from jaxref.diagnosis.causes.screen import Places, Screen
from jaxref.diagnosis.engine.faults import Faults
from jaxref.hooks.sites import Holds
from jaxref.layers.declaration import Use, Weight

PAIRED, PAIRED_IF_DEAR = 5, 3  # the most suspect experts, of which every pair is tried
PARTNERS = 32  # tried for the most suspect one, since its partner may have had no token


def gates_and_ups(parts: Sequence[Part]) -> Iterator[Hypothesis]:
    """Any two matrices that have a row for each of the same neurons, with their biases. Each compiles a program."""

    def pairs(part: Part, use: Use) -> dict[str, tuple[str, str]]:
        rows = [each for each in part.weights if each.use is use and each.neurons is not None and not each.by_column]
        twos = itertools.combinations(rows, 2)
        return {str(one.neurons): (one.name, other.name) for one, other in twos if one.neurons == other.neurons}

    def swapped(sets: Collection[str], words: str) -> Hypothesis:
        def change(part: Part) -> Faults | None:
            both = itertools.chain(pairs(part, Use.PROJECTION).items(), pairs(part, Use.BIAS).items())
            exchanged = tuple(pair for neurons, pair in both if neurons in sets)
            return part.sound.replace(exchanged=exchanged) if exchanged else None

        return Hypothesis("swap", f"{words} have changed places", change)

    found = {neurons: pair for part in parts for neurons, pair in pairs(part, Use.PROJECTION).items()}
    for neurons, pair in found.items():
        yield swapped([neurons], "the {} and {} matrices".format(*pair).replace("_", " "))
    if len(found) > 1:
        yield swapped(found, "the gate and up matrices of every feed-forward layer and expert")


def suspects(screen: Screen, scope: Places) -> list[int]:
    """The experts, by how much worse than the others their tokens fit."""
    misfits, routers = np.log1p(screen.squares(screen.error)), screen.simulator.spec.routers
    layers = [layer for layer in screen.exact.routings if layer in scope]
    evidence = np.zeros(max((routers[layer].experts for layer in layers), default=0))
    for layer in layers:
        routes = np.asarray(screen.exact.routings[layer].routes)[screen.positions]
        visits = (routes[..., None] == np.arange(len(evidence))).any(axis=1)
        evidence += (misfits - misfits.mean()) @ visits / np.sqrt(visits.sum(axis=0) + 1)
    return np.argsort(-evidence, kind="stable").tolist()


def experts(parts: Sequence[Part], ranked: Sequence[int], dear: bool) -> Iterator[Proposal]:
    stacks = list(dict.fromkeys(each.name for part in parts for each in _stacks(part) if each.is_matrix))

    def swapped(one: int, other: int, roles: Sequence[str] | None) -> Hypothesis:
        def change(part: Part) -> Faults | None:
            if not (own := _stacks(part)) or max(one, other) >= own[0].shape[0]:
                return None
            kept = np.arange(own[0].shape[0], dtype=np.int32)
            order = kept.copy()
            order[[one, other]] = other, one
            orders = {each.name: order if roles is None or each.name in roles else kept for each in own}
            return part.sound.replace(expert_orders=orders)

        whose = "" if roles is None else f"the {' and '.join(roles).replace('_', ' ')} matrices of "
        return Hypothesis("swap", f"{whose}experts {one} and {other} have changed places", change)

    pairs = [*itertools.combinations(ranked[: PAIRED_IF_DEAR if dear else PAIRED], 2)]
    pairs += [(ranked[0], other) for other in ranked[PAIRED:PARTNERS] if not dear]
    subsets = [None, *(roles for size in range(1, len(stacks)) for roles in itertools.combinations(stacks, size))]
    for pair in pairs:
        yield Variants([swapped(min(pair), max(pair), roles) for roles in subsets])


def _stacks(part: Part) -> list[Weight]:
    """The matrices that have a member for each expert, and their biases."""
    if not any(site.holds is Holds.ROUTES for site in part.sites):
        return []
    return [each for each in part.weights if (each.use, len(each.shape)) == (Use.BIAS, 2) or _is_stack(each)]


def _is_stack(weight: Weight) -> bool:
    return weight.use is Use.PROJECTION and weight.sliced and len(weight.shape) == 3
