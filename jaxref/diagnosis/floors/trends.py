"""What an error does as a whole: its size, and how far it scales or shifts the values.

Every element adds to these figures, so they show a fault long before a single element does. How much they vary by
chance depends on how the elements' errors are tied together, so that is measured, in the same noisy runs as the floor.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# All fitted to sound kernels and engines.
SIZE_MARGIN = 1.3
SPREADS = 4.0  # standard deviations that chance is allowed, before the doubt of few runs and many arrays
LEANING = 0.5  # of the error's size. Rounding can lean one way, as when a small term is lost in a larger one


class Trend(NamedTuple):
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


def root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(_mean_product(values, values))


def _mean_product(left: np.ndarray, right: np.ndarray) -> float:
    return float(np.einsum("i,i->", left.ravel(), right.ravel(), dtype=np.float64)) / left.size
