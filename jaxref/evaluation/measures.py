"""What `eval` can measure in each window: the loss, and perhaps acceptance, each rounding's cost or a base file."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxref.boundary.writing import atomically
from jaxref.corpus.windows import Window
from jaxref.evaluation import hosts
from jaxref.evaluation.acceptance import acceptances
from jaxref.evaluation.base_file import BaseWriter
from jaxref.evaluation.distributions import Computed, measure
from jaxref.evaluation.estimates import Mean
from jaxref.evaluation.scoring import group_scores, perplexity, with_followers
from jaxref.evaluation.tally import LIKELIEST, NLL
from jaxref.hooks.modes import EXACT, Arithmetic
from jaxref.running.executor import Executor
from jaxref.running.options import Options


@dataclass(frozen=True)
class Scorers:
    """No weight is read until there is a window to score."""

    executor: Executor
    options: Options
    batch: int | None = None

    def losses(self, windows: Iterable[Window]) -> Iterator[dict[str, np.ndarray]]:
        for _, losses, likeliest in group_scores(self.executor, with_followers(windows), self.options, self.batch):
            yield {NLL: losses, LIKELIEST: likeliest}

    def drafts(self, windows: Iterable[Window]) -> Iterator[dict[str, np.ndarray]]:
        return acceptances(self.executor, windows, self.options, self.batch)

    def breakdown(self, windows: Iterable[Window]) -> Iterator[dict[str, np.ndarray]]:
        named = variants(self.options.arithmetic)
        distinct = list(dict.fromkeys(named.values()))
        sides = [Computed(self.executor, replace(self.options, arithmetic=each)) for each in distinct]
        own, (windows, taken) = distinct.index(self.options.arithmetic), itertools.tee(windows)
        for found, window in zip(measure(sides, windows, self.batch), taken, strict=True):
            measures = {NLL: found.loss[own], LIKELIEST: found.top[own] == window.tokens[window.first_scored :]}
            for name, arithmetic in named.items():
                side = distinct.index(arithmetic)
                measures |= {f"{name} nll": found.loss[side], f"{name} kl": found.kl[side]}
            yield measures

    def recording(self, path: Path, windows: Iterable[Window]) -> Iterator[dict[str, np.ndarray]]:
        windows = list(windows)  # the file begins with all their tokens
        # The other hosts keep nothing, but must join in the gathering.
        target = atomically(path) if hosts.is_first() else contextlib.nullcontext(Path(os.devnull))
        with target as partial, open(partial, "wb") as file:
            for found in measure([BaseWriter(self.executor, self.options, windows, file)], windows, self.batch):
                yield {NLL: found.loss[0]}


def variants(arithmetic: Arithmetic) -> dict[str, Arithmetic]:
    alone = {name: Arithmetic(**{name: mode}) for name, mode in vars(arithmetic).items() if mode != "exact"}
    return {"exact": EXACT} | alone | {"all": arithmetic}


def costs(arithmetic: Arithmetic, means: Mapping[str, Mean]) -> list[dict[str, Any]]:
    """What `breakdown` found. `kl` is the mean divergence from the exact run."""
    return [
        {
            "name": name,
            **vars(variant),
            "nll": means[f"{name} nll"].value,
            "perplexity": perplexity(means[f"{name} nll"].value),
            "kl": means[f"{name} kl"].value,
            "kl_stderr": means[f"{name} kl"].stderr,
        }
        for name, variant in variants(arithmetic).items()
    ]
