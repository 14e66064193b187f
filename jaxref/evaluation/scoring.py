"""Gives each scored token's loss. Windows that begin alike, as a question's choices do, share their beginning."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from jaxref.corpus.windows import Window
from jaxref.errors import JaxrefError
from jaxref.kernels.span import Span
from jaxref.running.batching import batched
from jaxref.running.executor import Executor
from jaxref.running.mesh import filled, on_host
from jaxref.running.options import Options
from jaxref.running.reader import Reader

FEWEST_SHARED = 32  # tokens; fewer do not repay a cache and a pass of their own

Group = Sequence[Window]
Scored = tuple[Window, np.ndarray, np.ndarray]


def reader_of(executor: Executor, windows: Sequence[Window], options: Options) -> Reader:
    return Reader(executor, None if options.declared else [len(window.tokens) for window in windows])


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
) -> Iterator[Scored]:
    """Each window, with -log p of each token that it scores, and whether no other token was likelier there."""
    longest, batch = max(1, options.context - 1), 1 if options.watch else batch
    for rows in batched(executor, windows, longest, batch, length=Window.read, options=options):
        scores = row_scores(reader_of(executor, rows, options), [window.tokens for window in rows], options)
        for row, window in enumerate(rows):
            losses, likeliest = scores[:, row, window.predicting]
            yield window, losses, likeliest.astype(bool)


def shared_length(group: Group, short_context: int | None) -> int:
    """How many tokens are worth reading once for all: none that predicts, and none under other rope factors."""
    if len(group) < 2 or len({len(each.tokens) - 1 > (short_context or 0) for each in group}) > 1:
        return 0
    if short_context and any(len(each.tokens) - 1 == short_context for each in group):
        return 0  # callers differ in whether the last token, which is only predicted, counts as context
    most = min(each.first_scored for each in group) - 1
    alike = np.all([each.tokens[:most] == group[0].tokens[:most] for each in group], axis=0)
    length = int(np.append(alike, False).argmin())
    return length if length >= FEWEST_SHARED else 0


def with_followers(windows: Iterable[Window]) -> Iterator[Group]:
    remaining = iter(windows)
    return ([window, *itertools.islice(remaining, window.followers)] for window in remaining)


def group_scores(
    executor: Executor, groups: Iterable[Group], options: Options, batch: int | None = None
) -> Iterator[Scored]:
    """What `window_scores` gives for the windows of each group in turn. `batch` counts groups."""
    if options.watch:  # which sees each window whole
        yield from window_scores(executor, itertools.chain.from_iterable(groups), options)
        return
    longest = max(1, options.context - 1)

    def read(group: Group) -> int:
        return max(map(Window.read, group))

    for rows in batched(executor, groups, longest, batch, length=read, options=options):
        lengths = [shared_length(group, executor.spec.short_context) for group in rows]
        alone = [window for group, length in zip(rows, lengths, strict=True) if not length for window in group]
        sharing = [(group, length) for group, length in zip(rows, lengths, strict=True) if length]
        with_caches = batched(executor, sharing, longest, batch, length=lambda each: read(each[0]))  # fewer may fit
        together = itertools.chain.from_iterable(_after_shared(executor, each, options) for each in with_caches)
        apart = window_scores(executor, alone, options, batch)
        for group, length in zip(rows, lengths, strict=True):
            yield from itertools.islice(together if length else apart, len(group))


def _after_shared(executor: Executor, sharing: list[tuple[Group, int]], options: Options) -> Iterator[Scored]:
    reader = reader_of(executor, [group[0] for group, _ in sharing], options)
    deque(reader.read([group[0].tokens[:length] for group, length in sharing], options), 0)
    rounds = []
    for choice in range(max(len(group) for group, _ in sharing)):
        rests = [
            group[choice].tokens[length:] if choice < len(group) else np.zeros(0, np.int32) for group, length in sharing
        ]
        rounds.append(row_scores(reader.fork(), rests, options))
    for row, (group, length) in enumerate(sharing):
        for window, scores in zip(group, rounds, strict=False):
            losses, likeliest = scores[:, row, window.predicting.start - length : window.predicting.stop - length]
            yield window, losses, likeliest.astype(bool)


def require_finite(values: np.ndarray, place: str) -> None:
    if not np.isfinite(values).all():
        raise JaxrefError(f"the loss is not finite in {place}: the weights hold NaN or infinity, or a value overflowed")


def perplexity(nll: float) -> float:
    return math.inf if nll > 709 else math.exp(nll)
