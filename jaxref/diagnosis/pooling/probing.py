"""Finds a wrong attention scale in one layer, where its error is too small to tell from rounding by its size.

Over many positions, its direction still tells. Each layer's scale is changed in turn on a few positions, and the layers
whose change is most like the engine's error are tried on more. Only the last round decides, on positions of its own.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from jaxref.diagnosis.engine.simulator import Trial
from jaxref.diagnosis.floors.judgement import Standard
from jaxref.diagnosis.floors.scores import TINY
from jaxref.diagnosis.pooling.evidence import Errors, Fit
from jaxref.diagnosis.pooling.rollouts import PLAIN, Rollout
from jaxref.diagnosis.pooling.side_by_side import rows_of
from jaxref.diagnosis.precisions import Precision
from jaxref.hooks.sites import Holds

STEP = 0.1  # of the scale
ROUNDS = (0, 128, 416, 1440)  # the positions at which they begin and end
FEWEST_POSITIONS = 640
KEPT = 4  # one in so many layers goes on to the next round
BEYOND_DOUBT = 5.0  # standard deviations
LEAST_CHANGE, LEAST_LIKENESS = 0.03, 0.2  # a sound engine's errors can lean a little along any direction
PROMISING = 0.75  # of that likeness, without which there is no last round
WIDEST = 3.0  # times the floor, so that no position rules


class Lean(NamedTuple):
    """Of an error along the change that one layer's scale makes."""

    spreads: float  # how far beyond chance it is
    likeness: float  # a correlation
    change: float  # of the scale, that would make it


def wrong_scale(standard: Standard, rollouts: Sequence[Rollout], errors: Sequence[Errors], *, cut: bool) -> str | None:
    """A sentence about it. In float32, the size of the error has shown such a fault already."""
    spec, total = standard.simulator.spec, sum(len(each.positions) for each in errors)
    layers = [layer for layer in range(spec.layers) if spec.site_that(Holds.QUERY, layer)]
    if total < FEWEST_POSITIONS or not layers or standard.profile.precision == Precision.F32:
        return None
    # Most tokens of some sequences are certain, or repeat, and so say nothing.
    worth = [(own.worth @ Fit.weights_of([own])[0]) / len(own.tokens) for own in errors]
    order = np.argsort(worth, kind="stable")[::-1]
    rollouts, errors = [rollouts[at] for at in order], [errors[at] for at in order]
    for start, stop in itertools.pairwise(ROUNDS):
        probe = _Probe(standard, rollouts, errors, range(start, min(stop, total)), cut=cut)
        leans = {layer: probe.lean(layer) for layer in layers}
        layers = sorted(leans, key=lambda layer: -leans[layer].likeness)[: -(-len(layers) // KEPT)]
        if start and leans[layers[0]].likeness < PROMISING * LEAST_LIKENESS:
            return None
    lean = leans[layers[0]]
    if lean.spreads < BEYOND_DOUBT or lean.likeness < LEAST_LIKENESS or abs(lean.change) < LEAST_CHANGE:
        return None
    return (
        "The error is small, but it is not random. It follows the one that layer "
        f"{layers[0]} would make with {1 + lean.change:.2f} times its attention scale. Give layers to be sure of where."
    )


class _Probe:
    """Some of the positions, counted through all the rollouts."""

    def __init__(
        self, standard: Standard, rollouts: Sequence[Rollout], errors: Sequence[Errors], chosen: range, *, cut: bool
    ) -> None:
        self._standard, self._temperature = standard, (rollouts[0].dump.sampling or PLAIN).temperature
        starts = np.cumsum([0, *(len(each.positions) for each in errors)])
        self._parts = [
            (rollout, own, rows)
            for rollout, own, first in zip(rollouts, errors, starts, strict=False)
            if len(rows := np.arange(max(chosen.start - first, 0), min(chosen.stop - first, len(own.positions))))
        ]
        some = [replace(own, positions=own.positions[rows]) for _, own, rows in self._parts]
        figures = [
            (own.worth[rows], each.chances.tempered[rows], *(part[rows] for part in each.departures(cut=cut)))
            for each, own, rows in self._parts
        ]
        worth, self._exact, error, noise, self._floor = map(np.concatenate, zip(*figures, strict=True))
        self._weights = worth * np.concatenate(Fit.weights_of(some))
        self._contexts = np.unique(np.concatenate([each.contexts() for each in some]), return_inverse=True)[1]
        self._whole_error = error / self._floor
        self._errors = (np.column_stack([error, noise]) / self._floor[:, None]).clip(-WIDEST, WIDEST)

    def lean(self, layer: int) -> Lean:
        change = (self._with_scale_changed(layer) - self._exact) / self._floor
        along, weights = change.clip(-WIDEST, WIDEST), self._weights
        by_context = np.zeros(self._errors.shape)
        np.add.at(by_context, self._contexts, (weights * along)[:, None] * self._errors)
        totals = by_context.sum(axis=0)
        engine, *noisy = np.abs(totals) / (np.linalg.norm(by_context, axis=0) + TINY)
        # Errors that all the positions share widen chance, and the noisy runs have those too.
        spreads = engine / max(1.0, np.sqrt(np.mean(np.square(noisy))))
        likeness = abs(totals[0]) / np.sqrt((weights @ along**2) * (weights @ self._errors[:, 0] ** 2) + TINY)
        steps = (weights @ (along * self._whole_error)) / (weights @ (along * change) + TINY)
        return Lean(float(spreads), float(likeness), float(STEP * steps))

    def _with_scale_changed(self, layer: int) -> np.ndarray:
        simulator = self._standard.simulator
        queries = np.array([site.holds is Holds.QUERY for site in simulator.spec.sites_of(layer).values()])
        trial = Trial(faults={layer: simulator.sound[layer].replace(factors=1 + STEP * queries)})
        sequences, positions = zip(*((own.tokens, own.positions[rows]) for _, own, rows in self._parts), strict=True)
        chosen, found = [each.chosen[rows] for each, _, rows in self._parts], [np.empty(len(at)) for at in positions]
        for rows in rows_of(replace(self._standard, trial=trial), sequences, positions, samples=0):
            values = log_softmax(rows.exact / self._temperature, axis=1)
            for row, number, position in zip(values, rows.sequences, rows.positions, strict=True):
                at = np.searchsorted(positions[number], position)
                found[number][at] = row[chosen[number][at]]
        return np.concatenate(found)
