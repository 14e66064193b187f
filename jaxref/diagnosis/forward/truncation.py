"""Finds an FP8 cache that cuts values short, where it should round them to the nearest.

Its errors are only twice a sound one's, which a floor can hide. But they all point towards zero, so the engine errs
much as a run does whose cached values have shrunk.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.diagnosis.engine.faults import Faults
from jaxref.diagnosis.floors.judgement import Judgement, routes_of
from jaxref.diagnosis.floors.scores import TINY, difference
from jaxref.hooks.choosing import cache_format
from jaxref.hooks.sites import Holds

LOST = 2.0**-4 / (2 * math.log(2))  # half a step of E4M3's, as a share of a typical value
MOSTLY = 0.5  # of that loss must show
RUNS, SPREADS = 16, 5.5  # chance takes a sound engine so far from their mean about once in 20,000 times
SENTENCE = (
    "The errors are those of cached keys and values that are too small by about half a step of FP8. "
    "Look for a cast that cuts them short, where it should round to the nearest."
)


class Direction:
    """The `errors` that some faults would make in a stage, in floors, and the engine's `share` of them."""

    def __init__(self, judgement: Judgement, faults: Mapping[Any, Faults]) -> None:
        self._judgement, self._routes = judgement, routes_of(judgement.exact.routings)
        self.errors = self._in_floors(judgement.run(faults=faults, routes=self._routes).values)
        self._size = np.square(self.errors).sum() + TINY
        self.share = self._along(judgement.stage.output.array)

    def _in_floors(self, values: np.ndarray) -> np.ndarray:
        own = self._judgement
        return difference(values, own.exact.values, own.stage.output) / own.floor.astype(np.float64)

    def _along(self, values: np.ndarray) -> float:
        return float(np.vdot(self.errors, self._in_floors(values)) / self._size)

    @property
    def explained(self) -> float:
        """How much of the engine's squared error these faults would take away."""
        return float((2 * self.share - 1) * self._size)

    def excess(self) -> float:
        """Above 1, no sound engine has such a share."""
        if not self.share > MOSTLY:
            return 0.0
        stage, standard = self._judgement.stage, self._judgement.standard
        runs = (standard.simulator.run(stage, trial) for trial in standard.noisy_trials(self._routes, RUNS))
        sound = np.array([self._along(run.values) for run in runs])
        limit = max(MOSTLY, (SPREADS + math.log(standard.peers) / 2) * sound.std(ddof=1))
        return float((self.share - sound.mean()) / limit)


def with_truncation(judgement: Judgement) -> Judgement:
    """`judgement` has passed. Unless the engine leans that way, this costs one run."""
    faults = {layer: shrunk for layer in judgement.stage.layers if (shrunk := _with_shrunk_cache(judgement, layer))}
    if not faults or not judgement.finite or not (excess := Direction(judgement, faults).excess()):
        return judgement
    return replace(judgement, scores=replace(judgement.scores, truncation=excess))


def _with_shrunk_cache(judgement: Judgement, layer: int) -> Faults | None:
    simulator, roundings = judgement.standard.simulator, judgement.standard.profile.roundings
    in_fp8 = [
        site.holds is Holds.CACHED and cache_format(roundings, site).codes in ("fp8", "mxfp8", "checkpoint")
        for site in simulator.spec.sites_of(layer).values()
    ]
    return simulator.sound[layer].replace(factors=1 - LOST * np.array(in_fp8)) if any(in_fp8) else None
