"""The ways in which families stretch rope to longer contexts. Each changes the frequencies of the pairs."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class LinearScaling:
    factor: float

    def scaled(self, plain: np.ndarray, base: float) -> np.ndarray:
        return plain / self.factor


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_frequency_factor: float
    high_frequency_factor: float
    original_context: int

    def scaled(self, plain: np.ndarray, base: float) -> np.ndarray:
        turns = self.original_context * plain / (2 * math.pi)
        low, high = self.low_frequency_factor, self.high_frequency_factor
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns >= low).astype(float)
        return plain * kept + plain / self.factor * (1 - kept)


@dataclass(frozen=True)
class YarnScaling:
    """Pairs that turn over `beta_fast` times in the original context are kept, and those under `beta_slow` slowed."""

    factor: float
    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True

    def scaled(self, plain: np.ndarray, base: float) -> np.ndarray:
        def pair_that_turns(times: float) -> float:
            return 2 * len(plain) * math.log(self.original_context / (times * 2 * math.pi)) / (2 * math.log(base))

        low, high = pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * len(plain) - 1)
        kept = 1 - np.clip((np.arange(len(plain)) - low) / ((high - low) or 0.001), 0, 1)
        return plain * kept + plain / self.factor * (1 - kept)


@dataclass(frozen=True)
class ProportionalScaling:
    """Only the `turning` fastest pairs turn, at the frequencies that they have in a whole head, over `factor`."""

    turning: int
    factor: float = 1.0

    def scaled(self, plain: np.ndarray, base: float) -> np.ndarray:
        return np.where(np.arange(len(plain)) < self.turning, plain / self.factor, 0.0)


@dataclass(frozen=True)
class TableScaling:
    """Each frequency is divided by its own entry. Any further entries are padding."""

    divisors: tuple[float, ...]

    def scaled(self, plain: np.ndarray, base: float) -> np.ndarray:
        return plain / np.array(self.divisors[: len(plain)])


@dataclass(frozen=True)
class LongRopeScaling:
    """Two tables of divisors. A run takes `long` throughout if its context exceeds `original_context`."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    original_context: int


@dataclass(frozen=True)
class AxialScaling:
    """For the two axes of an image. Each half of the pairs has every other frequency, the same ones or `staggered`."""

    staggered: bool = False

    def scaled(self, plain: np.ndarray, base: float) -> np.ndarray:
        return np.concatenate([plain[::2], plain[int(self.staggered) :: 2]])


Scaling = (
    LinearScaling | Llama3Scaling | YarnScaling | ProportionalScaling | TableScaling | LongRopeScaling | AxialScaling
)
