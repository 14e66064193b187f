"""Says where in an array an error lies, along each of its axes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxref.diagnosis.floors.scores import NOTICEABLE

LOUDEST = 30.0  # times the floor, so that one wild element does not outweigh a whole tile
CONTRAST = 2.0  # by which the wrong indices must stand out from the others
LISTED_STRETCHES = 4
PLURALS = {"batch": "batches", "class": "classes", "index": "indices", "matrix": "matrices", "query": "queries"}


@dataclass(frozen=True)
class WrongIndices:
    """The indices of one axis at which an array is wrong, as stretches from a first to a last."""

    axis: int
    name: str
    stretches: tuple[tuple[int, int], ...]

    def __str__(self) -> str:
        count = sum(last - first + 1 for first, last in self.stretches)
        *start, noun = self.name.split(" ")
        plural = " ".join([*start, PLURALS.get(noun, noun + "s")])
        if len(self.stretches) > LISTED_STRETCHES:
            return f"{count} {plural} from {self.stretches[0][0]} to {self.stretches[-1][1]}"
        words = [str(first) if first == last else f"{first} to {last}" for first, last in self.stretches]
        return f"{plural if count > 1 else self.name} {' and '.join(words)}"


def locate(scores: np.ndarray, names: Sequence[str]) -> tuple[WrongIndices, ...]:
    """`scores` is error over floor. An axis along which the error is spread evenly is left out."""
    squares, found = np.square(np.minimum(np.abs(scores), LOUDEST)), dict[int, np.ndarray]()
    # The narrowest axis goes first: within its wrong indices, the other axes show more clearly.
    while options := {
        axis: wrong
        for axis in range(squares.ndim)
        if axis not in found and (wrong := _standing_out(squares, axis)) is not None
    }:
        axis = min(options, key=lambda axis: options[axis].mean())
        found[axis], squares = options[axis], squares.compress(options[axis], axis)
    return tuple(WrongIndices(axis, names[axis], _stretches(found[axis])) for axis in sorted(found))


def _standing_out(squares: np.ndarray, axis: int) -> np.ndarray | None:
    profile = np.sqrt(squares.mean(axis=tuple(other for other in range(squares.ndim) if other != axis)))
    terms = squares.size // len(profile)
    wrong = profile > NOTICEABLE + np.sqrt(2 * np.log(len(profile)) / terms)
    if wrong.all() or not wrong.any():
        return None
    # Where the error is large throughout, a few elements are right by chance.
    quiet = np.median(profile[~wrong])
    by_chance = terms < 8 and len(profile) > 8 and wrong.mean() > 0.5 and len(_stretches(wrong)) > 1
    return wrong if np.median(profile[wrong]) > CONTRAST * quiet and quiet < NOTICEABLE and not by_chance else None


def _stretches(wrong: np.ndarray) -> tuple[tuple[int, int], ...]:
    edges = np.flatnonzero(np.diff(wrong, prepend=False, append=False)).reshape(-1, 2)
    return tuple((int(first), int(end) - 1) for first, end in edges)
