"""Runs windows through a model, and gives each scored token's loss."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxref.evaluation.windows import Window
from jaxref.running.advancing import advanced, padded_span
from jaxref.running.driver import Driver, Options, Pass
from jaxref.running.streaming import Streaming
from jaxref.state import State, init_state
from jaxref.tuning import bucket, round_up, tiles

STREAMED_CHUNK = 2048
STREAMED_STREAM_BYTES = 32 << 20  # of residual streams that go through a block for one reading of it


def chunk_length(driver: Driver) -> int:
    """Longer windows are run in chunks of this length, through a state. Each chunk reads a streamed model again."""
    return max(tiles().chunk, STREAMED_CHUNK) if isinstance(driver, Streaming) else tiles().chunk


def grouped(
    driver: Driver, windows: Iterable[Window], longest: int, batch: int | None = None
) -> Iterator[list[list[Window]]]:
    """Windows in batches, and the batches in groups that go through each block together."""
    batch = batch or max(1, tiles().tokens // bucket(longest))
    batches = 1
    if isinstance(driver, Streaming) and longest <= chunk_length(driver):
        batches = max(
            1, STREAMED_STREAM_BYTES // (8 * driver.spec.width * driver.spec.streams * batch * bucket(longest))
        )
    remaining = iter(windows)
    while group := list(itertools.islice(remaining, batch * batches)):
        yield [group[start : start + batch] for start in range(0, len(group), batch)]


def run_in_chunks(
    driver: Driver, batches: Sequence[Sequence[np.ndarray]], options: Options
) -> Iterator[tuple[int, list[Pass]]]:
    """For each chunk of time, where it starts and each batch's finished pass. Use one before asking for the next."""
    longest, chunk = max(len(row) for rows in batches for row in rows), chunk_length(driver)
    states: list[State | None] = [None] * len(batches)
    if longest > chunk:
        states = [init_state(driver.spec, len(rows), round_up(longest, chunk), dtype=options.dtype) for rows in batches]
    for start in range(0, longest, chunk):
        spans = [padded_span([row[start : start + chunk] for row in rows], start) for rows in batches]
        passes = driver.run(list(zip(spans, states, strict=True)), options)
        yield start, passes
        if start + chunk < longest:
            states = [advanced(each, in_place=True) for each in passes]


def window_losses(
    driver: Driver, windows: Iterable[Window], options: Options, batch: int | None = None
) -> Iterator[tuple[Window, np.ndarray]]:
    """Each window, with -log p of each token that it scores. No window is longer than `options.context`."""
    for group in grouped(driver, windows, options.context - 1, batch):
        chunks = []
        for start, passes in run_in_chunks(driver, [[each.tokens[:-1] for each in rows] for rows in group], options):
            times = [each.stream.shape[1] for each in passes]
            targets = [
                padded_span([each.tokens[start + 1 :][:time] for each in rows], time=time).tokens
                for rows, time in zip(group, times, strict=True)
            ]
            chunks.append([np.asarray(part.loss, np.float64) for part in driver.likelihoods(passes, targets, options)])
        for rows, parts in zip(group, zip(*chunks, strict=True), strict=True):
            for window, losses in zip(rows, np.concatenate(parts, axis=1), strict=True):
                yield window, losses[window.first_scored - 1 : len(window.tokens) - 1]


def perplexity(nll: float) -> float:
    return math.inf if nll > 709 else math.exp(nll)
