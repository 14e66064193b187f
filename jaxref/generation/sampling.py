"""Chooses next tokens."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np

from jaxref.errors import InputError, JaxrefError

HOTTEST = 1e300  # beyond it the noise overflows


@dataclass(frozen=True)
class Choice:
    """`margin` is how far the runner-up's logit would have to rise for it to be chosen instead."""

    token: int
    margin: float
    runner_up: int | None


class Sampler:
    """Greedy at temperature 0. Otherwise the largest logit + temperature * Gumbel noise: a sample of the softmax."""

    def __init__(self, temperature: float = 0.0, top_k: int | None = None, top_p: float = 1.0, seed: int = 0) -> None:
        if not 0 <= temperature <= HOTTEST:
            raise InputError(f"--temperature must be from 0 to {HOTTEST}, not {temperature}")
        if top_k is not None and top_k < 1:
            raise InputError(f"--top-k must be at least 1, not {top_k}")
        if not 0 < top_p <= 1:
            raise InputError(f"--top-p must be above 0 and at most 1, not {top_p}")
        if seed < 0:
            raise InputError(f"--seed must be 0 or more, not {seed}")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)

    def choose(self, logits: np.ndarray) -> Choice:
        if not np.isfinite(logits).all():
            raise JaxrefError("the model's logits are not finite: its weights may hold NaN or infinity")
        scores = logits.copy()
        if self._temperature > 0:
            scores += self._temperature * self._random.gumbel(size=len(logits))
            scores[self._excluded(logits)] = -np.inf
        token = int(scores.argmax())
        best, scores[token] = scores[token], -np.inf
        return Choice(token, float(best - scores.max()), int(scores.argmax()) if scores.max() > -np.inf else None)

    def _excluded(self, logits: np.ndarray) -> np.ndarray:
        order = np.argsort(-logits, kind="stable")
        with np.errstate(over="ignore"):  # at a tiny temperature, a weight of exp(-inf) is right
            weights = np.exp((logits[order[: self._top_k]] - logits.max()) / self._temperature)
        kept = len(weights) if self._top_p == 1 else np.searchsorted(weights.cumsum(), self._top_p * weights.sum()) + 1
        return order[min(kept, len(weights)) :]


def continue_from(
    step: Callable[[np.ndarray], np.ndarray], prompt: np.ndarray, sampler: Sampler, most: int, ends: Collection[int]
) -> Iterator[Choice]:
    """Up to `most` choices. An end token is the last."""
    tokens = prompt
    for _ in range(most):
        choice = sampler.choose(step(tokens))
        yield choice
        if choice.token in ends:
            return
        tokens = np.array([choice.token])
