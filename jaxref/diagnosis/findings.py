"""Holds one array of any shape against its floor: a kernel's result, or the gradient of one tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxref.diagnosis.dumps.values import Values
from jaxref.diagnosis.floors.extents import WrongIndices, locate
from jaxref.diagnosis.floors.scores import TINY, ColumnTies, Floor, Scores, slice_limit
from jaxref.diagnosis.floors.trends import Trend, root_mean_square
from jaxref.diagnosis.reports.parts import times_the_floor

ONE_ROUNDING = 0.43  # its root mean square, in units of the type
LARGEST = 1e15  # its square is still a float32
CANCELLED = 1e6  # values whose rounding error is so many times their size are zero, as far as float64 can tell
MOSTLY = 0.5  # a scale or a bias is named if it makes up this share of the error's square, or is the only thing wrong
ROW_TESTS = {"median": "median row", "run": "run of rows", "position": "row", "channel": "column"}


@dataclass(frozen=True, kw_only=True)
class Finding:
    """The verdict on one array: a kernel's result, or a gradient. The *floor* is the error of rounding alone.

    Attributes:
        faulty: Whether any test failed.
        failed_tests: Their names, such as "scale" or "run of rows".
        share_of_limit: The worst test's figure over its limit. Above 1 is a fault.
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
            words += ". It is zero" if abs(self.factor) < 1e-6 else f". It is scaled by {factor_in_words(self.factor)}"
        return words + ("" if self.bias is None else f". It has a bias of {self.bias:+.3g}")


class Gauge:
    """Gathers noisy runs of one array, and then judges what the user's code gave for it.

    `stored` is the unit of the type in which that came. It counts where it is larger than the arithmetic's `unit`.
    """

    def __init__(self, exact: np.ndarray, unit: float, stored: float = 0.0) -> None:
        self._shape, self._unit = exact.shape, max(unit, stored)
        self._rows = (-1, next((size for size in reversed(exact.shape) if size > 1), 1))
        self.exact, self._stored = exact, stored * (stored > unit)
        self._ties, self._trends = ColumnTies(), list[Trend]()

    def _choose_measure(self, noisy: np.ndarray) -> None:
        """The statistics are in float32, so they see the array in a measure near its largest value.

        Where the values cancel to nothing, the noise sets the measure. It would otherwise be clipped as a fault is.
        """
        finite, noisy = (np.nan_to_num(x.reshape(self._rows), posinf=0, neginf=0) for x in (self.exact, noisy))
        self._measure = 2.0 ** np.frexp(max(np.abs(finite).max(), np.abs(noisy).max() / CANCELLED))[1]
        self._values = Values((finite / self._measure).astype(np.float32), self._stored)
        self._floor = Floor(self._values)

    def add(self, noisy: np.ndarray) -> None:
        if not self._trends:
            self._choose_measure(noisy)
        deviation = self._error_of(noisy, if_nan=0.0)
        if stored := self._values.unit:
            jolts = np.random.default_rng(len(self._trends)).standard_normal(deviation.shape, np.float32)
            deviation += ONE_ROUNDING * stored * self._values.array * jolts
        self._trends.append(Trend.of(deviation, self._values.array))
        self._ties.add(deviation)
        self._floor.add(deviation)

    def over_floor(self, error: np.ndarray) -> float:
        return root_mean_square(error) / self._measure / self._typical

    @property
    def _typical(self) -> float:
        return math.sqrt(np.mean([each.size**2 for each in self._trends]) + TINY)

    def _error_of(self, values: np.ndarray, if_nan: float) -> np.ndarray:
        with np.errstate(all="ignore"):
            error = np.subtract(values, self.exact, dtype=np.float64).reshape(self._rows)
            error = np.multiply(error, 1 / self._measure, out=np.empty(error.shape, np.float32))
        if not np.abs(error).max() < LARGEST:
            error[np.reshape(values == self.exact, self._rows)] = 0  # equal infinities
            error = np.nan_to_num(error, nan=if_nan).clip(-LARGEST, LARGEST)
        return error

    def finding(
        self,
        given: np.ndarray,
        peers: int,
        axes: Sequence[str],
        margin: float = 1.0,
        tests: Sequence[str] | None = None,
    ) -> Finding:
        """`peers` counts the arrays judged, any of which could be worst. `margin` widens the limits of the `tests`."""
        exact, floor, error = self._values.array, self._floor.measured(), self._error_of(given, if_nan=LARGEST)
        norm, trend = root_mean_square(exact), Trend.of(error, exact)
        norm *= norm * CANCELLED > self._typical
        limits = Trend.limits(self._trends, peers, ONE_ROUNDING * self._unit * norm + math.sqrt(TINY))
        scores = replace(Scores.of(error, floor, self._values, peers), common=self._ties.measured())
        ratios = (error / floor).reshape(self._shape)
        shares = {
            **{test: abs(figure) / limit for test, figure, limit in zip(Trend._fields, trend, limits, strict=True)},
            **{ROW_TESTS[test]: share for test, share in scores.shares.items()},
            "slice": self._worst_slice(scores),
            "element": float(np.abs(ratios).max() / slice_limit(ratios.size * peers, 1)),
        }
        shares = {test: shares[test] for test in tests or shares}
        failed = tuple(test for test, share in shares.items() if share > margin)
        non_finite = int((~np.isfinite(given) & (ratios != 0)).sum())
        extents = locate(ratios, axes) if failed else ()

        def named(test: str, figure: float) -> bool:
            rules = figure**2 > MOSTLY * trend.size**2 or (not extents and set(failed) <= {"scale", "bias"})
            return test in failed and rules and not non_finite

        # Where the values share a sign, a scale is also a bias. The one that explains more is named.
        is_bias, typical = named("bias", trend.bias), self._typical
        is_scale = named("scale", trend.scale) and not (is_bias and abs(trend.bias) > abs(trend.scale))
        unseen = math.sqrt(max((margin * limits.size) ** 2 - min(trend.size, typical) ** 2, 0))
        return Finding(
            faulty=bool(failed),
            failed_tests=failed,
            share_of_limit=float(max(shares.values()) / margin),
            error_over_floor=trend.size / typical,
            relative_error=trend.size / norm if norm else None,
            scale_error=trend.scale / norm if norm else 0.0,
            smallest_fault=unseen / norm if norm else None,
            smallest_scale=float(min(unseen, margin * limits.scale) / norm) if norm else None,
            factor=1 + trend.scale / norm if is_scale and norm else None,
            bias=float(trend.bias * self._measure) if is_bias and not is_scale else None,
            non_finite=non_finite,
            where=", ".join(map(str, extents)),
            extents=extents,
        )

    def _worst_slice(self, scores: Scores) -> float:
        """As a share of its limit. A slice is the rows that have one index of a leading axis, such as one head's."""
        leading = [size for size in self._shape if size > 1][:-1]
        squares, worst = np.square(scores.positions).reshape(leading), 0.0
        for axis, size in enumerate(leading if len(leading) > 1 else ()):
            profile = np.sqrt(np.moveaxis(squares, axis, 0).reshape(size, -1).mean(axis=1))
            worst = max(worst, float(profile.max() / slice_limit(size * scores.peers, squares.size // size)))
        return worst


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else f"{100 * share:.0f}%" if share < 100 else f"{share:.2g} times"


def factor_in_words(factor: float) -> str:
    """With three digits of its distance from 1."""
    return f"{factor:.{3 + max(0, -math.floor(math.log10(abs(factor - 1) or 1)))}g}"


def sensitivity_rows(findings: dict[str, Finding]) -> list[tuple[str, str]]:
    sizes = [(each.smallest_fault, each.smallest_scale) for each in findings.values() if each.smallest_fault]
    if not sizes:
        return []
    fault, scale = (
        " to ".join(dict.fromkeys([percent(min(column)), percent(max(column))])) for column in zip(*sizes, strict=True)
    )
    text = f"A bug would have been caught if it changed an array by {fault}, or its scale by {scale}."
    return [("sensitivity", f"{text} Smaller ones can hide in the rounding.")]
