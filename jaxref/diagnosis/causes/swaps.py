"""Weights that have changed places: rows of matrices that may be fused, such as a gate and an up, or two experts."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from jaxref.diagnosis.causes.hypotheses import GENERAL, Hypothesis, Part, Proposal, Variants, joined
from jaxref.diagnosis.causes.screen import Places, Screen
from jaxref.diagnosis.engine.faults import Faults
from jaxref.hooks.sites import Holds
from jaxref.layers.declaration import Use, Weight

PAIRED, PAIRED_IF_DEAR = 5, 3  # the most suspect experts, of which every pair is tried
PARTNERS = 32  # tried for the most suspect one, since its partner may have had no token


def layouts(parts: Sequence[Part]) -> Iterator[Hypothesis]:
    """Matrices that read the same may be one fused tensor, in which an engine expects another order of rows."""

    def relaid(words: str, orders: dict[tuple[str, ...], np.ndarray], cause: str) -> Hypothesis:
        def change(part: Part) -> Faults | None:
            own = {names: np.arange(sum(map(_rows, matrices))) for names, matrices in _fused(part).items()}
            changed = {names: order for names, order in orders.items() if len(own.get(names, ())) == len(order)}
            return part.sound.replace(row_orders=own | changed) if changed else None

        return Hypothesis(cause, words.replace("_", " "), change, GENERAL if cause == "layout" else 1.0)

    gates_and_ups = {}
    for names, matrices in {names: each for part in parts for names, each in _fused(part).items()}.items():
        for number, (words, order) in enumerate(_orders(matrices)):
            if is_swap := not number and len(matrices) == 2 and all(each.neurons is not None for each in matrices):
                gates_and_ups[names] = order
            yield relaid(words, {names: order}, "swap" if is_swap else "layout")
    if len(gates_and_ups) > 1:
        words = "the gate and up matrices of every feed-forward layer and expert have changed places"
        yield relaid(words, gates_and_ups, "swap")


def _fused(part: Part) -> dict[tuple[str, ...], list[Weight]]:
    """By the names of their products."""
    matrices, found = {each.name: each for each in part.weights}, defaultdict[Hashable, dict[str, Weight]](dict)
    for site in part.sites:
        if site.role and not site.spared and "heads" not in (matrix := matrices[site.role]).axes:
            found[matrix.sublayer, matrix.prefix, site.call or site.name][site.name.replace(".operand", ".product")] = (
                matrix
            )
    return {tuple(each): list(each.values()) for each in found.values()}


def _rows(matrix: Weight) -> int:
    return matrix.shape[-2]


def _orders(matrices: Sequence[Weight]) -> Iterator[tuple[str, np.ndarray]]:
    """Two of the symbols that the rows stand for are swapped, or some are interleaved, or one's heads are."""
    symbols = [(dict(each.parts) or {each.name: 1}, _rows(each)) for each in matrices]
    labels = np.hstack([np.resize(np.repeat([*own], [*own.values()]), count) for own, count in symbols])
    rows = {str(name): np.flatnonzero(labels == name) for name in dict.fromkeys(labels)}
    names, heads = list(rows), {each.heads for each in matrices}

    def moved(here: np.ndarray, there: np.ndarray) -> np.ndarray:
        order = np.arange(len(labels))
        order[here] = there
        return order

    def arranged(group: Sequence[str], pieces: int) -> np.ndarray:
        return np.hstack([rows[name].reshape(pieces, -1) for name in group]).ravel()

    def interleaved(group: Sequence[str], pieces: int, order: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        words = f"the rows of {joined(group, 'and')} are {{}}interleaved in {pieces} pieces"
        yield words.format(""), moved(np.sort(order), order)
        yield words.format("read as if "), moved(order, np.sort(order))

    larger = ((*names[:3], *more) for more in [(), *zip(names[3:]), names[3:]] if len(names) > 2)
    for group in dict.fromkeys([*itertools.combinations(names, 2), *larger]):
        size = math.gcd(*(len(rows[name]) for name in group))
        stored = math.gcd(size, 1 + np.count_nonzero(np.diff(rows[group[0]]) > 1))
        if len(group) == 2:
            swapped = arranged(group[::-1], stored)
            yield f"the {joined(group, 'and')} matrices have changed places", moved(np.sort(swapped), swapped)
        for pieces in (each for each in sorted({1, 2, 4, 8, size, *heads} - {stored}) if size % each == 0):
            yield from interleaved(group, pieces, arranged(group, pieces))
    for name, count in itertools.product(names, heads - {1}):
        if len(rows[name]) % count == 0:
            yield from interleaved([name], count, rows[name].reshape(count, -1).T.ravel())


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
