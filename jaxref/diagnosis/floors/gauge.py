"""Holds one array of any shape against its floor: a kernel's result, or the gradient of one tensor."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxref.diagnosis.dumps.values import Values
from jaxref.diagnosis.findings import Finding, locate
from jaxref.diagnosis.floors.scores import LARGEST, TINY, Floor, Scores, slice_limit

ONE_ROUNDING = 0.43  # its root mean square, in units of the type
CANCELLED = 1e6  # values whose rounding error is so many times their size are zero, as far as float64 can tell
MOSTLY = 0.5  # a scale or a bias is named if it makes up this share of the error's square, or is the only thing wrong
ROW_TESTS = {"median": "median row", "run": "run of rows", "position": "row", "channel": "column"}
# All fitted to sound kernels and engines.
SIZE_MARGIN = 1.3
SPREADS = 4.0  # standard deviations that chance is allowed, before the doubt of few runs and many arrays
LEANING = 0.5  # of the error's size. Rounding can lean one way, as when a small term is lost in a larger one


class Trend(NamedTuple):
    """What an error does as a whole. Every element adds to these figures, so they show a fault before any one does.

    How much they vary by chance depends on how the elements' errors are tied together, so the noisy runs measure that.
    """

    size: float  # the error's root mean square
    scale: float  # the root mean square of its part along the exact values, with its sign
    bias: float  # its mean

    @classmethod
    def of(cls, error: np.ndarray, exact: np.ndarray) -> "Trend":
        size, norm = root_mean_square(error), root_mean_square(exact)
        along = _mean_product(error, exact) / norm if norm else 0.0
        return cls(size, along, float(error.mean(dtype=np.float64)))

    @classmethod
    def limits(cls, runs: Sequence["Trend"], peers: int, one_rounding: float) -> "Trend":
        """`one_rounding` is the size of the error that rounding the exact values once would make."""
        figures, count = np.array(runs), len(runs)
        normal = math.sqrt(SPREADS**2 + 2 * math.log(peers))
        # Student's quantile, by Wallace's approximation: the spread is itself an estimate.
        spreads = math.sqrt((count - 1) * math.expm1(normal**2 / (count - 1.5)))
        centre, spread = np.abs(figures.mean(axis=0)), figures.std(axis=0, ddof=1)
        size = math.hypot(centre[0], one_rounding / 4)
        leaning = min(LEANING * size, one_rounding)
        scale, bias = SIZE_MARGIN * centre[1:] + np.hypot(spreads * spread[1:], leaning)
        return cls(SIZE_MARGIN * size + normal * spread[0], scale, bias)


class ColumnTies:
    """How far the errors in a column move together, from how much its size varies between noisy runs.

    A weight's gradient is a sum over tokens. Where a neuron fires for few of them, its whole column is a few draws.
    """

    def __init__(self) -> None:
        self._sizes, self._rows = list[np.ndarray](), 1

    def add(self, deviation: np.ndarray) -> None:
        squares, self._rows = np.square(deviation), len(deviation)
        # Every row counts alike, as it does once it is divided by its floor.
        squares /= squares.sum(axis=1, keepdims=True) + TINY
        self._sizes.append(squares.sum(axis=0, dtype=np.float64))

    def measured(self) -> float:
        """One over the independent terms that a typical column is worth, less what its length accounts for."""
        sizes = np.array(self._sizes)
        per_term = sizes.var(axis=0, ddof=1) / (2 * sizes.mean(axis=0) ** 2 + TINY)
        return float(np.clip(np.median(per_term) - 1 / self._rows, 0, 1))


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
        typical, of_rows = self._typical, scores.limits | {"channel": scores.channel_limits.max()}
        of_trend = zip(Trend._fields, trend, limits, strict=True)
        held = {  # each test's figure and limit, in floors
            **{test: (abs(figure) / typical, limit / typical) for test, figure, limit in of_trend},
            **{ROW_TESTS[test]: (share * of_rows[test], of_rows[test]) for test, share in scores.shares.items()},
            "slice": self._worst_slice(scores),
            "element": (np.abs(ratios).max(), slice_limit(ratios.size * peers, 1)),
        }
        shares = {test: held[test][0] / held[test][1] for test in tests or held}
        worst = max(shares, key=shares.__getitem__)
        failed = tuple(test for test, share in shares.items() if share > margin)
        non_finite = int((~np.isfinite(given) & (ratios != 0)).sum())
        extents = locate(ratios, axes) if failed else ()

        def named(test: str, figure: float) -> bool:
            rules = figure**2 > MOSTLY * trend.size**2 or (not extents and set(failed) <= {"scale", "bias"})
            return test in failed and rules and not non_finite

        # Where the values share a sign, a scale is also a bias. The one that explains more is named.
        is_bias = named("bias", trend.bias)
        is_scale = named("scale", trend.scale) and not (is_bias and abs(trend.bias) > abs(trend.scale))
        unseen = math.sqrt(max((margin * limits.size) ** 2 - min(trend.size, typical) ** 2, 0))
        return Finding(
            faulty=bool(failed),
            failed_tests=failed,
            worst_test=worst,
            limit=float(held[worst][1] * margin),
            share_of_limit=float(shares[worst] / margin),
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

    def _worst_slice(self, scores: Scores) -> tuple[float, float]:
        """Its score and limit. A slice is the rows that have one index of a leading axis, such as one head's."""
        leading = [size for size in self._shape if size > 1][:-1]
        squares, worst = np.square(scores.positions).reshape(leading), [(0.0, 1.0)]
        for axis, size in enumerate(leading if len(leading) > 1 else ()):
            profile = np.sqrt(np.moveaxis(squares, axis, 0).reshape(size, -1).mean(axis=1))
            worst.append((float(profile.max()), float(slice_limit(size * scores.peers, squares.size // size))))
        return max(worst, key=lambda each: each[0] / each[1])


def root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(_mean_product(values, values))


def _mean_product(left: np.ndarray, right: np.ndarray) -> float:
    return float(np.einsum("i,i->", left.ravel(), right.ravel(), dtype=np.float64)) / left.size
