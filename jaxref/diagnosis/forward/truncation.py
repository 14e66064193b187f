"""Finds an FP8 cache that cuts values short, where it should round them to the nearest.

Its errors are only twice a sound one's, which a floor can hide. But they all point towards zero, so the engine errs
much as a run does whose cached values have shrunk.
"""

import math
from dataclasses import replace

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


def with_truncation(judgement: Judgement) -> Judgement:
    """`judgement` has passed. Unless the engine leans that way, this costs one run."""
    stage, standard, exact = judgement.stage, judgement.standard, judgement.exact
    faults = {layer: shrunk for layer in stage.layers if (shrunk := _with_shrunk_cache(judgement, layer))}
    if not faults or not judgement.finite:
        return judgement

    def in_floors(values: np.ndarray) -> np.ndarray:
        return difference(values, exact.values, stage.output) / judgement.floor.astype(np.float64)

    routes = routes_of(exact.routings)
    direction = in_floors(judgement.run(faults=faults, routes=routes).values)
    direction /= np.square(direction).sum() + TINY
    if not (found := np.vdot(direction, in_floors(stage.output.array))) > MOSTLY:
        return judgement
    runs = (standard.simulator.run(stage, trial) for trial in standard.noisy_trials(routes, RUNS))
    sound = np.array([np.vdot(direction, in_floors(run.values)) for run in runs])
    limit = max(MOSTLY, (SPREADS + math.log(standard.peers) / 2) * sound.std(ddof=1))
    return replace(judgement, scores=replace(judgement.scores, truncation=float((found - sound.mean()) / limit)))


def _with_shrunk_cache(judgement: Judgement, layer: int) -> Faults | None:
    simulator, roundings = judgement.standard.simulator, judgement.standard.profile.roundings
    in_fp8 = [
        site.holds is Holds.CACHED and cache_format(roundings, site).codes in ("fp8", "mxfp8", "checkpoint")
        for site in simulator.spec.sites_of(layer).values()
    ]
    return simulator.sound[layer].replace(factors=1 - LOST * np.array(in_fp8)) if any(in_fp8) else None
