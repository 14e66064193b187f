"""Norms that lose a row, because the square of a large value does not fit their type."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from jaxref.diagnosis.causes.hypotheses import FITTED, Hypothesis, Part
from jaxref.diagnosis.causes.screen import Places, Screen
from jaxref.diagnosis.engine.faults import Faults
from jaxref.hooks.sites import Holds

MEASURES = ("that has a value beyond", "whose length is over")
RANGE = 2.0**-6, 2.0**26
FINEST, HOPELESS = 2.0**-12, 2.0**-6  # of an octave: where the search ends, and where it does if nothing has helped


def fitted(screen: Screen, scope: Places) -> Iterator[Hypothesis]:
    inner = any("heads" in dict(site.axes) for site in screen.sites(scope, Holds.VARIANCE))
    for measure in range(len(MEASURES)):
        for of_heads in (True, False)[: 1 + inner]:
            if limit := _threshold(screen, scope, measure, of_heads):
                yield _overflow(measure, of_heads, limit)


def _overflow(measure: int, of_heads: bool, limit: float) -> Hypothesis:
    def change(part: Part) -> Faults | None:
        norms = [site.holds is Holds.VARIANCE and (of_heads or "heads" not in dict(site.axes)) for site in part.sites]
        limits = np.full((len(norms), len(MEASURES)), np.inf)
        limits[norms, measure] = limit
        return part.narrowed(limits=limits) if any(norms) else None

    words = f"a norm{'' if of_heads else ' of the stream'} loses each row {MEASURES[measure]} {limit:g}"
    return Hypothesis("overflow", f"{words}, as when its squares overflow", change, FITTED)


def _threshold(screen: Screen, scope: Places, measure: int, of_heads: bool) -> float | None:
    """The misfit falls in steps towards the threshold from both sides, so the ends of the lowest step are bisected."""

    @functools.cache
    def misfit(limit: float) -> float:
        return screen.misfit(screen.residual(screen.faults(_overflow(measure, of_heads, limit), scope)))

    tried = list(RANGE)
    while True:
        tried.sort()
        least = min(map(misfit, tried))
        lowest = [number for number, limit in enumerate(tried) if misfit(limit) == least]
        below, above = tried[max(lowest[0] - 1, 0) : lowest[0] + 1], tried[lowest[-1] : lowest[-1] + 2]
        helped = least < misfit(RANGE[1])
        gaps = [ends for ends in (below, above) if math.log2(ends[-1] / ends[0]) > (FINEST if helped else HOPELESS)]
        if not gaps:
            break
        tried += [math.sqrt(low * high) for low, high in gaps]
    if not helped:
        return None
    middle = math.sqrt(below[-1] * above[0])
    roundest = [2.0 ** round(math.log2(middle)), *(float(f"{middle:.{digits}g}") for digits in range(1, 6)), below[-1]]
    return next(limit for limit in roundest if below[0] <= limit <= above[-1] and misfit(limit) <= least)
