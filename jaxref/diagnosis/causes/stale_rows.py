"""Cached rows that hold another sequence's keys and values.

What they hold is unknown, so no run can reproduce the dump. Other rows of the dump's own sequence stand in, chosen in
several ways. The engine's error must then be like theirs: as large at each position, and as well aligned with their
mean as each of them is.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxref.diagnosis.causes import ropes
from jaxref.diagnosis.causes.hypotheses import Estimate, Hypothesis
from jaxref.diagnosis.causes.masks import CacheRows, misread
from jaxref.diagnosis.causes.screen import Places, Screen
from jaxref.diagnosis.floors.judgement import Judgement
from jaxref.diagnosis.floors.scores import NOTICEABLE

OWN, DONATED = (1.0, 0.0), (0.0, 1.0)
STAND_INS, STAND_INS_IF_DEAR = 8, 4
SEED_STRIDE = 104729
OFFSETS = (17, 64), (65, 1024), (1025, 16384)  # the farther positions are off, the more channels of a key turn
# All fitted, to stale rows and to other faults of attention that were planted in transformers.
LIKENESS, LATER_LIKENESS = 0.75, 0.35  # of the stand-ins' cosine, and of their mean that the error holds
LEAST_COSINE = 0.4
SIZES = 0.35, 3.0  # times theirs, at the median position
STRAYS = 0.1  # the share of the positions beyond their reach that may be wrong, as by a route
CLOSER = 0.03  # in a cosine


def estimates(screen: Screen, rows: CacheRows, scope: Places) -> Iterator[Estimate]:
    def fits(faulty: Judgement) -> bool:
        own = screen if faulty is screen.faulty else Screen(faulty)
        return own is screen or _StandIns(own, own.scope, _readings(own, rows, DONATED)).are_like_the_error(
            LATER_LIKENESS
        )

    others = _StandIns(screen, scope, _readings(screen, rows, DONATED))
    cosine = others.cosine(screen.error, others.mean)
    if cosine < LEAST_COSINE or not others.are_like_the_error(LIKENESS):
        return
    # Rows that are hidden, or whose keys alone are wrong, are missing from the output in the same way.
    if others.cosine(screen.error, screen.response(screen.faults(rows.missed(), scope))) > cosine + CLOSER:
        return
    rivals = (_StandIns(screen, scope, each) for each in _wrong_keys(screen, rows))
    if all(rival.left(others.weights) >= others.left(others.weights) for rival in rivals):
        words = misread("cache_rows", f"read other keys and values than those of {rows}", rows.read()).words
        remark = "The error has the size, the direction and the onset of that. Which rows they are is an estimate."
        yield Estimate("cache_rows", words, scope, fits, remark)


def _count(screen: Screen) -> int:
    return STAND_INS_IF_DEAR if screen.dear else STAND_INS


def _readings(screen: Screen, rows: CacheRows, values: tuple[float, float]) -> list[Hypothesis]:
    """Choices of other keys, with their own `values` or with others."""
    seeds = (SEED_STRIDE * (1 + number) for number in range(_count(screen)))
    return [misread("cache_rows", "", rows.read(keys=DONATED, values=values, seed=seed)) for seed in seeds]


def _wrong_keys(screen: Screen, rows: CacheRows) -> Iterator[list[Hypothesis]]:
    """Kinds of fault that spoil keys and leave values alone. One is positions that are off by an unknown amount."""
    yield _readings(screen, rows, OWN)
    for ends in OFFSETS:
        sizes = np.geomspace(*ends, _count(screen))
        yield [ropes.offset(screen.onset, round(size) * (-1) ** number) for number, size in enumerate(sizes)]


class _StandIns:
    """What several faults of one kind do to the output."""

    def __init__(self, screen: Screen, scope: Places, hypotheses: Sequence[Hypothesis]) -> None:
        self._screen = screen
        self._responses = [screen.response(screen.faults(each, scope)) for each in hypotheses]
        self.mean = np.mean(self._responses, axis=0)
        self._squares = np.mean([screen.squares(each) for each in self._responses], axis=0)
        # The part of their mean's square that is due to their being few.
        self._chance = (self._squares - screen.squares(self.mean)) / (len(hypotheses) - 1)
        self.weights = (self._squares > 0) / (1 + screen.squares(screen.error) + self._squares)

    def cosine(self, one: np.ndarray, other: np.ndarray) -> float:
        along, *lengths = (
            self.weights @ self._screen.products(*pair) for pair in ((one, other), (one, one), (other, other))
        )
        return float(along / np.sqrt(np.prod(lengths) + 1e-300))

    def left(self, weights: np.ndarray) -> float:
        """What their mean leaves of the error."""
        return float(weights @ (self._screen.squares(self._screen.error - self.mean) - self._chance))

    def are_like_the_error(self, likeness: float) -> bool:
        screen, own, beyond = self._screen, self._screen.squares(self._screen.error), self._squares == 0
        loud = ~beyond & (np.maximum(own, self._squares) > NOTICEABLE**2)
        if not loud.any() or (own[beyond] > screen.faulty.scores.limits["position"] ** 2).sum() > STRAYS * beyond.sum():
            return False
        size = np.sqrt(np.median((own / (1 + self._squares))[loud]))
        usual = np.median([self.cosine(each, len(self._responses) * self.mean - each) for each in self._responses])
        held, whole = screen.products(screen.error, self.mean), screen.squares(self.mean) - self._chance
        aligned = self.cosine(screen.error, self.mean) > likeness * usual
        return bool(SIZES[0] < size < SIZES[1] and aligned and self.weights @ (held - likeness * whole) > 0)
