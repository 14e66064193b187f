"""The verdict on one array of any shape, and where in it the error lies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxref.boundary.figures import to_within
from jaxref.diagnosis.floors.scores import NOTICEABLE
from jaxref.diagnosis.reports.parts import percent, times_the_floor

LOUDEST = 30.0  # times the floor, so that one wild element does not outweigh a whole tile
CONTRAST = 2.0  # by which the wrong indices must stand out from the others
LISTED_STRETCHES = 4
TESTED = {"size": "whole error", "scale": "error of scale", "bias": "mean error", "median row": "median row"}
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


@dataclass(frozen=True, kw_only=True)
class Finding:
    """The verdict on one array: a kernel's result, or a gradient. The *floor* is the error of rounding alone.

    Attributes:
        faulty: Whether any test failed.
        failed_tests: Their names, such as "scale" or "run of rows".
        worst_test: The one that came nearest to its limit, or furthest past it.
        limit: That test's limit, in floors.
        share_of_limit: Its figure over that limit. Above 1 is a fault.
        error_over_floor: The error's root mean square, over the floor.
        relative_error: The error's root mean square, over that of the values.
        scale_error: The part of the error that is a multiple of the values.
        smallest_fault: The smallest relative error that would have been caught.
        smallest_scale: The smallest error of scale that would have been caught.
        factor: The wrong scale, if that is the fault.
        bias: The added constant, if that is the fault.
        non_finite: How many values are NaN or infinite where the reference's are not.
        where: Where the error lies, in words. It is empty if the error is everywhere.
        extents: The same, as stretches of indices for each axis.
    """

    faulty: bool
    failed_tests: tuple[str, ...]
    worst_test: str
    limit: float
    share_of_limit: float
    error_over_floor: float
    relative_error: float | None
    scale_error: float
    smallest_fault: float | None
    smallest_scale: float | None
    factor: float | None = None
    bias: float | None = None
    non_finite: int = 0
    where: str = ""
    extents: tuple[WrongIndices, ...] = ()

    def __str__(self) -> str:
        where = f" in {self.where}" if self.where else " throughout" if self.faulty else ""
        if self.non_finite:
            return f"{self.non_finite} of its values {'is' if self.non_finite == 1 else 'are'} not finite,{where}"
        zero = "should be zero" if self.faulty else "zero"
        off = zero if self.relative_error is None else f"{percent(self.relative_error)} off"
        words = f"{off}, {times_the_floor(self.error_over_floor)}" + f", wrong{where}" * self.faulty
        if self.factor is not None:
            factor = factor_in_words(self.factor, self.smallest_scale or 0.0)
            words += ". It is zero" if abs(self.factor) < 1e-6 else f". It is scaled by {factor}"
        words += "" if self.bias is None else f". It has a bias of {self.bias:+.2g}"
        return f"{words}. {self._failure}" if self.faulty else words

    @property
    def _failure(self) -> str:
        figure, tested = self.share_of_limit * self.limit, TESTED.get(self.worst_test, f"worst {self.worst_test}")
        # A narrow failure needs more digits than a floor is good to, or the figure would read as its limit.
        digits = 2 + max(0, math.ceil(-math.log10(self.share_of_limit - 1 + 1e-4) - 0.5))
        shown, limit = (f"{float(f'{each:.{digits}g}'):,g}" for each in (figure, self.limit))
        return f"Its {tested} is at {shown} times the expected error, where the limit is {limit}"


def factor_in_words(factor: float, doubt: float) -> str:
    """With three digits of its distance from 1, or as many as its `doubt` allows."""
    shown = to_within(factor, max(doubt, min(abs(factor - 1), abs(factor)) / 10))
    return f"{float(shown):.15g}"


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
