"""Moves a state past the tokens of a finished pass."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.kernels.tiles import bucket
from jaxref.running.executor import Pass
from jaxref.state import KVCache, Span, State, append_rows


def _append(
    caches: list[KVCache | None], rows: list[KVCache | None], span: Span, stream: Array
) -> tuple[list[KVCache | None], Array]:
    # Inside a caller's jit, XLA writes in place only if it can see that the writes follow the reads. So they are made
    # to depend on the last stream, by adding a zero that it cannot fold.
    zero = ((stream[:, 0, 0] > 0) & (stream[:, 0, 0] < 0)).astype(jnp.int32)
    after_reads = span.replace(start=span.start + zero)
    return jax.tree.map(
        lambda stored, new: append_rows(stored, new, after_reads), caches, rows
    ), span.start + span.lengths


_append_to_copy = jax.jit(_append)
_append_in_place = jax.jit(_append, donate_argnums=0)


def advanced(finished: Pass, *, in_place: bool = False) -> State:
    """The next state. `in_place` takes over the old state's KV buffers, and writes only beyond its positions."""
    state, updates = finished.state, finished.updates
    assert state is not None
    append = _append_in_place if in_place else _append_to_copy
    caches, rows = [block.cache for block in state.blocks], [update.cache for update in updates]
    caches, position = append(caches, rows, finished.span, finished.stream)
    blocks = tuple(update.replace(cache=cache) for update, cache in zip(updates, caches, strict=True))
    return state.replace(position=position, blocks=blocks)


@functools.partial(jax.jit, static_argnums=1)
def _extend(cache: KVCache, capacity: int) -> KVCache:
    return jax.tree.map(lambda rows: jnp.pad(rows, [(0, 0), (0, 0), (0, capacity - rows.shape[2]), (0, 0)]), cache)


def grown(state: State, capacity: int) -> State:
    blocks = tuple(block.replace(cache=block.cache and _extend(block.cache, capacity)) for block in state.blocks)
    return state.replace(blocks=blocks, capacity=capacity)


def padded_span(rows: Sequence[np.ndarray], start: int | np.ndarray = 0, time: int | None = None) -> Span:
    """Sequences of any lengths as one batch, padded to `time` or to a bucket."""
    lengths = np.array([len(row) for row in rows], np.int32)
    tokens = np.zeros((len(rows), time or bucket(int(lengths.max()))), np.int32)
    for padded, row in zip(tokens, rows, strict=True):
        padded[: len(row)] = row
    return jax.device_put(Span(tokens, np.full(len(rows), start, np.int32), lengths))  # type: ignore[arg-type]
