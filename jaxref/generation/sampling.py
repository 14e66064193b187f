"""Chooses next tokens, by one rule on the host and on a device."""

from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxref.errors import InputError, JaxrefError

HOTTEST = 1e300  # beyond it the noise overflows


@dataclass(frozen=True)
class ChosenToken:
    """`margin` is how far the runner-up's logit would have to rise for it to be chosen instead."""

    token: int
    margin: float
    runner_up: int | None


class Ranking(NamedTuple):
    """The two best tokens and their scores, as arrays, and whether every logit was finite."""

    first: Any
    second: Any
    first_score: Any
    second_score: Any
    finite: Any


@dataclass(frozen=True)
class Rule:
    """Greedy at temperature 0. Otherwise the largest logit + temperature * Gumbel noise: a sample of the softmax."""

    temperature: float
    top_k: int | None
    top_p: float

    def rank(self, xp: Any, logits: Any, noise: Any) -> Ranking:
        """`xp` is NumPy or `jax.numpy`."""
        scores, tokens = logits, xp.arange(len(logits))
        if self.temperature > 0:
            scores = xp.where(self._allowed(xp, logits, tokens), logits + self.temperature * noise, -xp.inf)
        rest = xp.where(tokens == scores.argmax(), -xp.inf, scores)
        return Ranking(scores.argmax(), rest.argmax(), scores.max(), rest.max(), xp.isfinite(logits).all())

    def _allowed(self, xp: Any, logits: Any, tokens: Any) -> Any:
        if self.top_k is None and self.top_p == 1:
            return True
        order = xp.argsort(-logits, stable=True)[: self.top_k]
        weights = xp.exp((logits[order] - logits.max()) / self.temperature)
        last = order[-1 if self.top_p == 1 else (weights.cumsum()[:-1] < self.top_p * weights.sum()).sum()]
        return (logits > logits[last]) | ((logits == logits[last]) & (tokens <= last))


class Sampler:
    """Each choice uses up one row of noise, so the text does not depend on how many are made at once."""

    def __init__(self, temperature: float = 0.0, top_k: int | None = None, top_p: float = 1.0, seed: int = 0) -> None:
        if not 0 <= temperature <= HOTTEST:
            raise InputError(f"--temperature must be from 0 to {HOTTEST}, not {temperature}")
        if top_k is not None and top_k < 1:
            raise InputError(f"--top-k must be at least 1, not {top_k}")
        if not 0 < top_p <= 1:
            raise InputError(f"--top-p must be above 0 and at most 1, not {top_p}")
        if seed < 0:
            raise InputError(f"--seed must be 0 or more, not {seed}")
        self.rule, self._random = Rule(temperature, top_k, top_p), np.random.default_rng(seed)
        self._drawn = deque[Any]()

    def noise(self, choices: int, vocab: int) -> np.ndarray:
        """[choices, vocab], for the next choices. A greedy rule has none."""
        while len(self._drawn) < choices:
            self._drawn.append(self._random.gumbel(size=vocab if self.rule.temperature else 0))
        return np.array(list(self._drawn)[:choices])

    def choose(self, logits: np.ndarray) -> ChosenToken:
        # At a tiny temperature, a weight of exp(-inf) is right. Logits that are not finite are refused below.
        with np.errstate(over="ignore", invalid="ignore"):
            return self.accept(self.rule.rank(np, logits, self.noise(1, len(logits))[0]))

    def accept(self, ranking: Ranking) -> ChosenToken:
        if not ranking.finite:
            raise JaxrefError("the model's logits are not finite: its weights may hold NaN or infinity")
        self._drawn.popleft()
        runner_up = int(ranking.second) if ranking.second_score > -np.inf else None
        return ChosenToken(int(ranking.first), float(ranking.first_score) - float(ranking.second_score), runner_up)
