"""Runs windows through a model, and gives each scored token's loss."""

import math
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from jaxref.corpus.windows import Window
from jaxref.errors import JaxrefError
from jaxref.kernels.span import Span
from jaxref.running.batching import batched
from jaxref.running.executor import Executor, Pass
from jaxref.running.mesh import filled, on_host
from jaxref.running.options import Options
from jaxref.running.reader import Reader


def reader_of(executor: Executor, windows: Sequence[Window], options: Options) -> Reader:
    return Reader(executor, None if options.declared else [len(window.tokens) for window in windows])


def read_windows(
    executor: Executor, windows: Sequence[Window], options: Options, chunk: int | None = None
) -> Iterator[tuple[int, Pass]]:
    """A window's last token is only predicted."""
    rows = [window.tokens[:-1] for window in windows]
    return reader_of(executor, windows, options).read(rows, options, chunk, final=True)


def row_scores(reader: Reader, rows: Sequence[np.ndarray], options: Options) -> np.ndarray:
    """[2, rows, time]: -log p of each token after a row's first, and whether no other token was likelier there."""
    executor, chunks = reader.executor, []
    for offset, finished in reader.read([row[:-1] for row in rows], options, final=True):
        time = finished.stream.shape[1]
        targets = Span.of(filled([row[offset + 1 :][:time] for row in rows], executor.mesh), time).tokens
        found = jax.tree.map(on_host, executor.likelihood(finished, targets))
        chunks.append(np.array([found.loss, found.target == found.peak], np.float64))
    return np.concatenate(chunks, axis=-1)


def window_scores(
    executor: Executor, windows: Iterable[Window], options: Options, batch: int | None = None
) -> Iterator[tuple[Window, np.ndarray, np.ndarray]]:
    """Each window, with -log p of each token that it scores, and whether no other token was likelier there."""
    for rows in batched(
        executor, windows, max(1, options.context - 1), 1 if options.watch else batch, length=Window.read
    ):
        scores = row_scores(reader_of(executor, rows, options), [window.tokens for window in rows], options)
        for row, window in enumerate(rows):
            losses, likeliest = scores[:, row, window.predicting]
            yield window, losses, likeliest.astype(bool)


def window_losses(
    executor: Executor, windows: Iterable[Window], options: Options, batch: int | None = None
) -> Iterator[tuple[Window, np.ndarray]]:
    """Each window, with -log p of each token that it scores."""
    return ((window, losses) for window, losses, _ in window_scores(executor, windows, options, batch))


def require_finite(values: np.ndarray, place: str) -> None:
    if not np.isfinite(values).all():
        raise JaxrefError(f"the loss is not finite in {place}: the weights hold NaN or infinity, or a value overflowed")


def perplexity(nll: float) -> float:
    return math.inf if nll > 709 else math.exp(nll)
