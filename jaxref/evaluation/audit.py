"""Scores a sample of a narrower run's windows again, in float64 on the host."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxref.corpus.windows import Window
from jaxref.evaluation.scoring import window_scores
from jaxref.kernels.residues.choice import products
from jaxref.running.compiling import host_device
from jaxref.running.executor import Executor
from jaxref.running.options import Options


@dataclass
class Sample:
    """The `size` windows whose numbers hash lowest: a fair sample, and the same however a run is cut up."""

    size: int
    windows: list[dict[str, Any]] = field(default_factory=list)

    def offer(self, number: int, window: Window, losses: np.ndarray) -> None:
        if self.size and (len(self.windows) < self.size or _lot(number) < _lot(self.windows[-1]["number"])):
            self.windows.append({"number": number, "tokens": window.tokens.tolist(), "losses": losses.tolist()})
            self.windows = sorted(self.windows, key=lambda kept: _lot(kept["number"]))[: self.size]


def _lot(number: int) -> bytes:
    return hashlib.sha256(str(number).encode()).digest()


def audit(executor: Executor, sample: Sample, options: Options) -> dict[str, Any]:
    """`difference` is the run's mean loss over the sampled windows, less the float64 one."""
    kept = sorted(sample.windows, key=lambda each: each["number"])
    windows = [Window(np.array(each["tokens"], np.int32), len(each["tokens"]) - len(each["losses"])) for each in kept]
    with jax.enable_x64(True), jax.default_device(host_device("the audit runs")), products("native"):
        if executor.mesh or jax.default_backend() != "cpu":
            executor = Executor(executor.weights, budget=executor.budget)
        scored = window_scores(executor, windows, replace(options, dtype=np.dtype(np.float64)), batch=1)
        exact = np.concatenate([losses for _, losses, _ in scored])
    found = np.concatenate([each["losses"] for each in kept])
    return {
        "windows": [each["number"] for each in kept],
        "tokens": len(exact),
        "nll": float(found.mean()),
        "nll_float64": float(exact.mean()),
        "difference": float((found - exact).mean()),
        "max_token_difference": float(np.abs(found - exact).max()),
    }
