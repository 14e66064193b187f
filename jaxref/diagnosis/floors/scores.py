"""The floor, an error as a multiple of it, and the limits past which that is a fault."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxref.diagnosis.dumps.values import Values
from jaxref.diagnosis.numpy_or_jax import numpy_or_jax

RUN = 8  # neighbouring positions, which together show a fault that none shows alone
NOTICEABLE = 1.5  # times the floor: more than most clean positions score
DOUBT = 1.5  # fitted
MEDIAN_SQUARE = 0.455  # of a standard normal number
TINY, LARGEST = 1e-30, 1e15  # the square of the largest is still a float32


@numpy_or_jax
def difference(xp: Any, values: Any, exact: Any, stored: Values) -> Any:
    """values - exact, less what the form in which the engine's were `stored` hides."""
    error = (values - exact.astype(np.float64, copy=False)).clip(-LARGEST, LARGEST).astype(np.float32)
    if stored.normalised:
        counted = xp.isfinite(error) & (True if stored.known is None else stored.known)
        common = xp.where(counted, error, 0).sum(axis=1) / counted.sum(axis=1).clip(1).astype(np.float32)
        error -= common.clip(-stored.drift, stored.drift)[:, None]
    return error if stored.known is None else xp.where(stored.known, error, 0)


class Floor:
    """Each element's root mean square deviation in noisy runs, which are added one at a time.

    A few runs estimate one element badly, so half of its variance is taken from those of its position and its channel.
    Where the runs disagree on a whole position, one direction rules its error, and its floor is raised for the doubt.
    """

    def __init__(self, stored: Values) -> None:
        self._stored, self._sizes = stored, list[Any]()
        self._total: Any = None

    def add(self, deviation: Any) -> None:
        """May overwrite `deviation`."""
        self._total, size = _with_run(deviation, self._total)
        self._sizes.append(size)

    def measured(self) -> Any:
        return _pooled(self._total, self._sizes, self._stored)


@numpy_or_jax
def _with_run(xp: Any, deviation: Any, total: Any) -> tuple[Any, Any]:
    deviation *= deviation
    size = xp.sqrt(deviation.sum(axis=1, keepdims=True))
    if total is not None:
        deviation += total
    return deviation, size


@numpy_or_jax
def _pooled(xp: Any, total: Any, each_size: list[Any], stored: Values) -> Any:
    sizes = xp.stack(each_size)
    doubt = 1 + (DOUBT * sizes.std(axis=0) / (sizes.mean(axis=0) + TINY)) ** 2
    in_row, in_channel = (count.clip(1).astype(np.float32) for count in _counts(xp, stored))
    by_position = total.sum(axis=1, keepdims=True) / in_row[:, None] + TINY
    by_channel = (total / by_position).sum(axis=0) / in_channel
    variance = (total + by_position * by_channel) * (doubt / (2 * len(each_size)))
    variance += xp.square(stored.unit * xp.nan_to_num(stored.array, posinf=0, neginf=0)).astype(np.float32) / 5
    if stored.step is not None:
        variance += xp.square(stored.step[:, None]).astype(np.float32) / 9
    if stored.drift < math.inf:  # it cannot be told from the error of a row's only entry
        variance += (in_row[:, None] == 1).astype(np.float32) * stored.drift**2
    return xp.sqrt(variance + TINY)


def _counts(xp: Any, stored: Values) -> tuple[Any, Any]:
    """Of the known elements in each row, and in each channel."""
    rows, channels = stored.array.shape
    if stored.known is None:
        return xp.full(rows, channels), xp.full(channels, rows)
    return stored.known.sum(axis=1), stored.known.sum(axis=0)


def slice_limit(slices: int, terms: np.ndarray | int) -> np.ndarray | np.float64:
    """The limit for the worst of some `slices`, each a root mean square of so many `terms`. Its figures are fitted."""
    return 1.8 + 2.5 * np.sqrt(2 * math.log(slices + 1) / terms)


class Sums(NamedTuple):
    """Of the squares of error over floor, in some rows, with how many terms each has."""

    by_position: np.ndarray
    by_channel: np.ndarray
    position_terms: np.ndarray
    channel_terms: np.ndarray
    signed: np.ndarray  # of error over floor itself, in each channel


@numpy_or_jax
def sums_of(xp: Any, error: Any, floor: Any, stored: Values) -> Sums:
    ratios = xp.nan_to_num(error / floor, nan=LARGEST).clip(-LARGEST, LARGEST)
    signed, squares = ratios.sum(axis=0, dtype=np.float64), xp.square(ratios)
    by_position, by_channel = (squares.sum(axis=axis, dtype=np.float64) for axis in (1, 0))
    return Sums(by_position, by_channel, *_counts(xp, stored), signed)


class Misturned(NamedTuple):
    """Rope follows the wrong axes of an image."""

    excess: float
    sentence: str
    onset: int


@dataclass(frozen=True)
class Scores:
    """Root mean squares of error over floor. `peers` counts the stages judged, any of which could be worst.

    The figures in the limits are fitted to sound engines.
    """

    positions: np.ndarray
    channels: np.ndarray
    channel_rows: np.ndarray  # how many positions each channel's score rests on
    peers: int
    terms: np.ndarray  # how many channels each position's score rests on
    contexts: np.ndarray | None = None  # of a model's tokens. Without them, rows are independent and wide
    common: float = 0.0  # the variance that is allowed for an error which all positions share, in floors
    truncation: float = 0.0  # how much the error is that of a cache which is cut short, as a share of its limit
    misturned: Misturned | None = None

    @classmethod
    def of(cls, error: np.ndarray, floor: np.ndarray, stored: Values, peers: int) -> "Scores":
        return cls.gathered([sums_of(error, floor, stored)], peers, stored.contexts)

    @classmethod
    def gathered(
        cls, tiles: Iterable[Sums], peers: int, contexts: np.ndarray | None, quantised: bool = False
    ) -> "Scores":
        """In a `quantised` engine, all positions meet the same errors in the weights and in the cached rows."""
        by_position, by_channel, terms, channel_terms, signed = zip(*tiles, strict=True)
        in_row, rows = np.concatenate(terms), np.sum(channel_terms, axis=0).clip(1)
        positions = np.sqrt(np.concatenate(by_position) / in_row.clip(1))
        means = np.sum(signed, axis=0) / rows
        common = quantised * np.clip(np.median(means**2 / MEDIAN_SQUARE - 1 / rows), 0, 1)
        return cls(positions, np.sqrt(np.sum(by_channel, axis=0) / rows), rows, peers, in_row, contexts, float(common))

    @functools.cached_property
    def judged(self) -> np.ndarray:
        """The rows of which anything is known."""
        return np.flatnonzero(self.terms) if self.terms.any() else np.arange(len(self.terms))

    @functools.cached_property
    def independent_rows(self) -> float:
        """How many rows of independent errors these are worth. One token, repeated, makes one error again and again."""
        if self.contexts is None:
            return len(self.judged)
        return len(self.judged) ** 2 / float(np.square(np.bincount(self.contexts[self.judged])).sum())

    @property
    def median(self) -> float:
        return float(np.median(self.positions[self.judged]))

    @functools.cached_property
    def runs(self) -> np.ndarray:
        """The median of each run of judged rows, by its first. A run that mostly repeats itself scores 0."""
        rows = np.lib.stride_tricks.sliding_window_view(self.judged, min(RUN, len(self.judged)))
        medians = np.median(self.positions[rows], axis=1)
        if self.contexts is None:
            return medians
        different = 1 + np.count_nonzero(np.diff(np.sort(self.contexts[rows], axis=1), axis=1), axis=1)
        return medians * (2 * different > rows.shape[1])

    @functools.cached_property
    def limits(self) -> dict[str, float]:
        """A worst case grows with the number of things that it is taken over, and a median of few is nearly a worst."""
        position = 2.4 + 0.35 * math.log(max(len(self.judged) * self.peers, 80))
        median = min(1.3 + 2.4 / math.sqrt(self.independent_rows), position)
        return {"median": median, "run": max(0.66 * position, median), "position": position}

    @functools.cached_property
    def position_limits(self) -> np.ndarray:
        """A row of few channels is nearly one element, and its errors have much in common."""
        few = 0 if self.contexts is None else slice_limit(len(self.judged) * self.peers, (self.terms + 1) / 2)
        return np.maximum(self.limits["position"], few)

    @functools.cached_property
    def channel_limits(self) -> np.ndarray:
        rows = (self.channel_rows * self.independent_rows / len(self.judged)).clip(1)
        slices = len(self.channels) * self.peers
        # A shared error is one draw for each channel. The floor of a channel can be half the variance of the others'.
        return np.sqrt(np.asarray(slice_limit(slices, rows)) ** 2 + 2 * self.common * 2 * math.log(slices + 1))

    @functools.cached_property
    def shares(self) -> dict[str, float]:
        """Each test's score as a share of its limit."""
        return {
            "median": self.median / self.limits["median"],
            "run": float(self.runs.max() / self.limits["run"]),
            "position": float((self.positions / self.position_limits).max()),
            "channel": float((self.channels / self.channel_limits).max()),
        }

    @property
    def excess(self) -> float:
        """Above 1 is a fault."""
        return max(*self.shares.values(), self.truncation, self.misturned.excess if self.misturned else 0.0)

    @property
    def onset(self) -> int:
        """The row at which a fault begins: the first that fails a test, and back from there while the error shows."""
        if self.misturned:
            return self.misturned.onset
        scores = self.positions[self.judged]
        loud = scores > NOTICEABLE
        starts = [*np.flatnonzero((self.positions > self.position_limits)[self.judged])[:1]]
        limit = self.limits["run"]
        starts += [run + (scores[run:] > limit).argmax() for run in np.flatnonzero(self.runs > limit)[:1]]
        if not starts or np.median(scores[: min(starts) + 1]) > NOTICEABLE:
            return int(self.judged[loud.argmax() if loud.any() else scores.argmax()])
        row = min(starts)
        while row and loud[row - 1]:
            row -= 1
        return int(self.judged[row])
