"""Estimates, from one backward pass, how much of an error lies along each direction.

The error's projection on a direction's effect is exact. The length of that effect comes from the projections of random
vectors, whose parts at the knob's separate terms make many samples out of few vectors.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxref.diagnosis.engine.nudges import Direction, Knob
from jaxref.diagnosis.leaning.errors import EvenErrors
from jaxref.spec import MainPlace

RANDOM_VECTORS = 2
PRIOR_SAMPLES = 4  # for a knob's terms being independent
LARGEST_CHANGE = 1e3  # a knob that needs more has no effect but float32's errors, as a scale before a norm
ALIKE = 3e-3  # two directions whose projections are in the same proportions have the same effect
UPPER_QUARTILE = 1.15  # of the size of a standard normal number


@dataclass(frozen=True)
class Lead:
    twins: tuple[Direction, ...]  # they have the same effect
    share: float  # of the error's length that lies along it
    change: float  # in the factor, that would make that much


@dataclass(frozen=True)
class Survey:
    directions: list[Direction]
    totals: np.ndarray  # [directions, vectors]: the projections of the error, and then of the random vectors
    lengths: np.ndarray

    @classmethod
    def of(cls, errors: EvenErrors, vector: np.ndarray) -> "Survey":
        signs = np.random.default_rng(0).integers(0, 2, (RANDOM_VECTORS, len(vector)), np.int8) * 2 - 1
        parts = defaultdict[Knob, dict[tuple[MainPlace, ...], list[np.ndarray]]](lambda: defaultdict(list))
        in_all: dict[Knob, tuple[list[MainPlace], np.ndarray]] = {}

        def close(knob: Knob) -> None:
            places, terms = in_all.pop(knob)
            if len(places) > 1:
                parts[knob][tuple(sorted(places))].append(_sums(terms))  # type: ignore[type-var]

        for place, knob, terms in errors.slopes(np.vstack([vector, signs], dtype=np.float32)):
            whole = terms.sum(axis=-1, keepdims=True, dtype=np.float64)
            parts[knob][place,].append(_sums(np.dstack([whole, terms]) if knob.members > 1 else whole))
            if place is not None:
                if knob in in_all and place in in_all[knob][0]:  # the next batch has begun
                    close(knob)
                places, earlier = in_all.get(knob, ([], 0))
                in_all[knob] = [*places, place], earlier + whole
        for knob in list(in_all):
            close(knob)

        directions, totals, lengths = list[Direction](), [], []
        for knob, by_places in parts.items():
            total, squares = np.concatenate([sum(each) for each in by_places.values()], axis=-1)
            squares, random = squares[1:].mean(axis=0), np.square(total[1:]).mean(axis=0)
            # One token's nudge reaches the others, so the terms are not quite independent, alike in every layer.
            ratios = (random / np.where(squares > 0, squares, np.nan))[squares > 0]
            lengths.append(np.sqrt(squares * (ratios.sum() + PRIOR_SAMPLES) / (len(ratios) + PRIOR_SAMPLES)))
            totals.append(total.T)
            for where, each in by_places.items():
                directions += [Direction(where, knob, member) for member in (None, *range(each[0].shape[-1] - 1))]
        total, length = np.concatenate(totals), np.concatenate(lengths)
        usable = np.flatnonzero(np.isfinite(length) & (np.abs(total[:, 0]) < LARGEST_CHANGE * length**2))
        return cls([directions[at] for at in usable], total[usable], length[usable])

    @property
    def shares(self) -> np.ndarray:
        return np.abs(self.totals[:, 0]) / self.lengths

    @property
    def chance(self) -> float:
        """The spread of the shares, which a fault along a few directions hardly moves."""
        return float(np.quantile(self.shares, 0.75)) / UPPER_QUARTILE if self.directions else np.inf

    def leads(self, plainness: Callable[[Direction], Any]) -> Iterator[Lead]:
        """The largest first. Of twins, the plainest comes first, and gives the change."""
        shares, seen = self.shares, np.zeros(len(self.directions), bool)
        marks = self.totals * np.where(self.totals[:, :1] < 0, -1, 1)
        marks /= np.linalg.norm(marks, axis=1, keepdims=True)
        for at in np.argsort(-shares):
            if not seen[at]:
                alike = np.flatnonzero(~seen & (np.linalg.norm(marks - marks[at], axis=1) < ALIKE))
                twins = sorted(alike, key=lambda each: plainness(self.directions[each]))
                seen[twins], change = True, self.totals[twins[0], 0] / self.lengths[twins[0]] ** 2
                yield Lead(tuple(self.directions[each] for each in twins), shares[at], change)


def _sums(terms: np.ndarray) -> np.ndarray:
    """Of the terms and of their squares: [2, vectors, members]."""
    terms = terms.astype(np.float64)
    return np.stack([terms.sum(axis=1), np.square(terms).sum(axis=1)])
