"""The floor, an error as a multiple of it, and the limits past which that is a fault."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from jaxref.diagnosis.dumps import Values

RUN = 8  # neighbouring positions, which together show a fault that none shows alone
NOTICEABLE = 1.5  # times the floor: more than most clean positions score
DOUBT = 1.5
TINY = 1e-30


def difference(values: np.ndarray, exact: np.ndarray, stored: Values) -> np.ndarray:
    """values - exact, less what the form in which the engine's were `stored` hides."""
    with np.errstate(all="ignore"):
        error = np.subtract(values, exact, dtype=np.float64).clip(-1e15, 1e15).astype(np.float32)
        known = True if stored.known is None else stored.known
        if stored.normalised:
            error -= error.mean(axis=1, keepdims=True, where=known & np.isfinite(error))
    return error if stored.known is None else np.where(known, error, 0)


class Floor:
    """Each element's root mean square deviation in noisy runs, which are added one at a time.

    A few runs estimate one element badly, so half of its variance is taken from those of its position and its channel.
    Where the runs disagree on a whole position, one direction rules its error, and its floor is raised for the doubt.
    """

    def __init__(self, stored: Values) -> None:
        self._stored, self._total, self._sizes = stored, np.zeros(stored.array.shape, np.float32), list[np.ndarray]()

    def add(self, deviation: np.ndarray) -> None:
        """Overwrites `deviation`."""
        self._total += np.square(deviation, out=deviation)
        self._sizes.append(np.sqrt(deviation.sum(axis=1, keepdims=True)))

    def measured(self) -> np.ndarray:
        stored, total, sizes = self._stored, self._total, self._sizes
        doubt = 1 + (DOUBT * np.std(sizes, axis=0) / (np.mean(sizes, axis=0) + TINY)) ** 2
        known = np.ones_like(total[:1], bool) if stored.known is None else stored.known
        by_position = total.sum(axis=1, keepdims=True) / known.sum(axis=1, keepdims=True).clip(1) + TINY
        by_channel = (total / by_position).sum(axis=0) / np.broadcast_to(known, total.shape).sum(axis=0).clip(1)
        variance = (total + by_position * by_channel) * (doubt / (2 * len(sizes)))
        variance += np.square(stored.unit * np.nan_to_num(stored.array, posinf=0, neginf=0)) / 5
        if stored.step is not None:
            variance += stored.step[:, None] ** 2 / 9
        return np.sqrt(variance + TINY, dtype=np.float32)


def floor_of(deviations: Iterable[np.ndarray], stored: Values) -> np.ndarray:
    floor = Floor(stored)
    for deviation in deviations:
        floor.add(deviation)
    return floor.measured()


def slice_limit(slices: int, terms: np.ndarray | int) -> np.ndarray:
    """The limit for the worst of some `slices`, each a root mean square of so many `terms`. Its figures are fitted."""
    return 1.8 + 2.5 * np.sqrt(2 * math.log(slices + 1) / terms)


@dataclass(frozen=True)
class Scores:
    """Root mean squares of error over floor. `peers` counts the stages judged, any of which could be worst."""

    positions: np.ndarray
    channels: np.ndarray
    channel_rows: np.ndarray  # how many positions each channel's score rests on
    peers: int

    @classmethod
    def of(cls, error: np.ndarray, floor: np.ndarray, stored: Values, peers: int) -> "Scores":
        with np.errstate(all="ignore"):
            squares = np.square(np.nan_to_num(error / floor, nan=1e15).clip(-1e15, 1e15))
        known = np.broadcast_to(True, squares.shape) if stored.known is None else stored.known
        rows = known.sum(axis=0).clip(1)
        by_position = squares.sum(axis=1, dtype=np.float64) / known.sum(axis=1).clip(1)
        return cls(np.sqrt(by_position), np.sqrt(squares.sum(axis=0, dtype=np.float64) / rows), rows, peers)

    @property
    def median(self) -> float:
        return float(np.median(self.positions))

    @functools.cached_property
    def runs(self) -> np.ndarray:
        """The median of each run of positions, by its first."""
        size = min(RUN, len(self.positions))
        return np.median(np.lib.stride_tricks.sliding_window_view(self.positions, size), axis=1)

    @functools.cached_property
    def limits(self) -> dict[str, float]:
        """A worst case grows with the number of things that it is taken over, and a median of few is nearly a worst."""
        rows = len(self.positions)
        position = 2.4 + 0.35 * math.log(max(rows * self.peers, 80))
        median = min(1.3 + 2.4 / math.sqrt(rows), position)
        return {"median": median, "run": max(0.66 * position, median), "position": position}

    @functools.cached_property
    def channel_limits(self) -> np.ndarray:
        return slice_limit(len(self.channels) * self.peers, self.channel_rows)

    @functools.cached_property
    def shares(self) -> dict[str, float]:
        """Each test's score as a share of its limit."""
        worst = {"median": self.median, "run": self.runs.max(), "position": self.positions.max()}
        channel = float((self.channels / self.channel_limits).max())
        return {test: float(score / self.limits[test]) for test, score in worst.items()} | {"channel": channel}

    @property
    def excess(self) -> float:
        """Above 1 is a fault."""
        return max(self.shares.values())

    @property
    def onset(self) -> int:
        """The row at which a fault begins: the first that fails a test, and back from there while the error shows."""
        loud = self.positions > NOTICEABLE
        starts = [*np.flatnonzero(self.positions > self.limits["position"])[:1]]
        starts += [run + loud[run:].argmax() for run in np.flatnonzero(self.runs > self.limits["run"])[:1]]
        if not starts or np.median(self.positions[: min(starts) + 1]) > NOTICEABLE:
            return int(loud.argmax() if loud.any() else self.positions.argmax())
        row = min(starts)
        while row and loud[row - 1]:
            row -= 1
        return int(row)
