"""Means and quantiles over a stream of windows, with their standard errors, in constant memory."""

import math
from dataclasses import dataclass, field
from typing import IO

import numpy as np


@dataclass
class Mean:
    """Σ value / Σ weight over tokens, summed in float64 on the host. Each list is n, Σx, Σw, Σx², Σxw and Σw²."""

    by_token: list[float] = field(default_factory=lambda: [0.0] * 6)
    by_window: list[float] = field(default_factory=lambda: [0.0] * 6)

    def add(self, values: np.ndarray, weights: np.ndarray | None = None) -> None:
        """One window's tokens."""
        x = np.asarray(values, np.float64)
        w = np.ones_like(x) if weights is None else np.asarray(weights, np.float64)
        self.by_token = _added(self.by_token, x, w)
        self.by_window = _added(self.by_window, x.sum(keepdims=True), w.sum(keepdims=True))

    @property
    def weight(self) -> int:
        return int(self.by_token[2])

    @property
    def value(self) -> float:
        return self.by_token[1] / self.weight if self.weight else math.nan

    @property
    def stderr(self) -> float:
        """The larger of two: with tokens taken as independent, which they are not, and with windows, which are few."""
        variances = [
            n / (n - 1) * max(0.0, xx - 2 * self.value * xw + self.value**2 * ww) / w**2
            for n, _, w, xx, xw, ww in (self.by_token, self.by_window)
            if n > 1 and w
        ]
        return math.sqrt(max(variances, default=math.nan))


def _added(sums: list[float], x: np.ndarray, w: np.ndarray) -> list[float]:
    terms = len(x), x.sum(), w.sum(), (x * x).sum(), (x * w).sum(), (w * w).sum()
    return [total + float(term) for total, term in zip(sums, terms, strict=True)]


class Quantiles:
    """Exact quantiles of values that are kept in a file, and are put in order there."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.count = file, 0

    def add(self, values: np.ndarray) -> None:
        self._file.write(np.asarray(values, np.float64).tobytes())
        self.count += len(values)

    def quantile(self, share: float) -> tuple[float, float]:
        """The quantile, and its standard error: half the span of the ranks within one binomial deviation."""
        rank, deviation = share * (self.count - 1), math.sqrt(self.count * share * (1 - share))
        ranks = np.clip([rank - deviation, rank, rank + deviation], 0, self.count - 1)
        below, above = np.floor(ranks).astype(int), np.ceil(ranks).astype(int)
        values = np.memmap(self._file, np.float64, "r+", shape=self.count)
        values.partition([*below, *above])
        least, middle, most = (values[below] + (values[above] - values[below]) * (ranks % 1)).tolist()
        return middle, (most - least) / 2
