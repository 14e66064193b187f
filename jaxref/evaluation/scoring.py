"""Runs windows through a model, and gives each scored token's loss."""

import math
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from jaxref.errors import JaxrefError
from jaxref.kernels.tiles import round_up
from jaxref.running.advancing import padded_span
from jaxref.running.batching import chunk_length, grouped
from jaxref.running.executor import Driver, Options, Pass
from jaxref.running.mesh import empty_state, filled, next_state, on_host
from jaxref.state import State
from jaxref.text.windows import Window


def run_in_chunks(
    driver: Driver, batches: Sequence[Sequence[np.ndarray]], options: Options, chunk: int | None = None
) -> Iterator[tuple[int, list[Pass]]]:
    """For each chunk of time, where it starts and each batch's finished pass. Use one before asking for the next."""
    batches = [filled(driver, rows) for rows in batches]
    longest, chunk = max(len(row) for rows in batches for row in rows), chunk or chunk_length(driver)
    states: list[State | None] = [None] * len(batches)
    if longest > chunk:
        states = [empty_state(driver, len(rows), round_up(longest, chunk), options.dtype) for rows in batches]
    for start in range(0, longest, chunk):
        spans = [padded_span([row[start : start + chunk] for row in rows], start) for rows in batches]
        passes = driver.run(list(zip(spans, states, strict=True)), options)
        yield start, passes
        if start + chunk < longest:
            states = [next_state(driver, each) for each in passes]


def window_scores(
    driver: Driver, windows: Iterable[Window], options: Options, batch: int | None = None
) -> Iterator[tuple[Window, np.ndarray, np.ndarray]]:
    """Each window, with -log p of each token that it scores, and whether no other token was likelier there."""
    for group in grouped(driver, windows, max(1, options.context - 1), batch):
        chunks = []
        for start, passes in run_in_chunks(driver, [[each.tokens[:-1] for each in rows] for rows in group], options):
            times = [each.stream.shape[1] for each in passes]
            targets = [
                padded_span(filled(driver, [each.tokens[start + 1 :][:time] for each in rows]), time=time).tokens
                for rows, time in zip(group, times, strict=True)
            ]
            parts = jax.tree.map(on_host, driver.likelihoods(passes, targets, options))
            chunks.append([np.array([part.loss, part.target == part.peak], np.float64) for part in parts])
        for rows, parts in zip(group, zip(*chunks, strict=True), strict=True):
            scores = np.concatenate(parts, axis=-1)
            for row, window in enumerate(rows):
                losses, likeliest = scores[:, row, window.predicting]
                yield window, losses, likeliest.astype(bool)


def window_losses(
    driver: Driver, windows: Iterable[Window], options: Options, batch: int | None = None
) -> Iterator[tuple[Window, np.ndarray]]:
    """Each window, with -log p of each token that it scores. No window is longer than `options.context`."""
    return ((window, losses) for window, losses, _ in window_scores(driver, windows, options, batch))


def require_finite(values: np.ndarray, place: str) -> None:
    if not np.isfinite(values).all():
        raise JaxrefError(f"the loss is not finite in {place}: the weights hold NaN or infinity, or a value overflowed")


def perplexity(nll: float) -> float:
    return math.inf if nll > 709 else math.exp(nll)
