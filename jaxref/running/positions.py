"""Reads a caller's `position_ids`, in which a 0 starts a sequence, and the next token's position is one higher."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

from jaxref.errors import InputError
from jaxref.kernels.attention import UNLIMITED
from jaxref.kernels.span import Span
from jaxref.state import State


def positioned(span: Span, position_ids: Any = None, state: State | None = None) -> Span:
    """The span with each token's position, the slot at which its sequence began, and as context that sequence's end.

    `position_ids` are in the span's columns. Without them, each row goes on with the sequence that the state ends in.
    Padding counts as more of a row's last sequence.
    """
    earlier = (0, 0) if state is None or state.sequence_start is None else (state.sequence_start, state.position_offset)
    if position_ids is None and (state is None or state.sequence_start is None):
        return span
    given = span.start, span.lengths, position_ids, *earlier
    xp: Any = jnp if any(isinstance(each, Tracer) for each in jax.tree.leaves(given)) else np
    start, lengths = xp.asarray(span.start)[:, None], xp.asarray(span.lengths)[:, None]
    columns = np.arange(span.tokens.shape[1], dtype=np.int32)
    slots, valid = start + columns, columns < lengths
    first, offset = (xp.where(start == 0, 0, xp.asarray(each, np.int32).reshape(-1, 1)) for each in earlier)

    ids = slots + offset if position_ids is None else xp.asarray(position_ids)
    in_range = (ids >= 0) & (ids <= min(UNLIMITED - 1, np.iinfo(ids.dtype).max))
    narrowed = xp.where(in_range & valid, ids, 0).astype(np.int32)
    offset = xp.where(start == 0, narrowed[:, :1], offset)  # a row's first sequence may stand anywhere
    begins = valid & (ids == 0)
    latest = _running_max(xp.where(begins, slots, -1))
    starts, positions = xp.where(latest < 0, first, latest), xp.where(latest < 0, slots + offset, slots - latest)

    forgotten = valid & (slots < starts)
    wrong = valid & ~(in_range & (narrowed == positions))
    if xp is np and forgotten.any():
        raise InputError("the state was moved back before its last packed sequence: start another with position_ids")
    if xp is np and wrong.any():
        row, token = np.argwhere(wrong)[0]
        raise InputError(
            f"position_ids must rise by 1 at each token, from 0 up to {UNLIMITED - 1:,}, or be 0 where a sequence "
            f"starts. Token {token} of row {row} has {ids[row, token]}, where {positions[row, token]} would go on"
        )
    is_last = xp.concatenate([begins[:, 1:], xp.ones_like(begins[:, :1])], axis=1)
    ends = -_running_max(-xp.where(is_last, xp.minimum(columns + 1, lengths), lengths)[:, ::-1])[:, ::-1]
    span = span.replace(position_ids=positions, segment_starts=starts, context=positions + ends - columns)
    return span if xp is np else spoilt(span, (forgotten | wrong).any(axis=1))


def spoilt(span: Span, rows: Any) -> Span:
    """Under jit nothing can be refused, so these rows get the token -1, which reads as NaN."""
    return span.replace(tokens=jnp.where(rows[:, None] & span.valid, -1, span.tokens))


def _running_max(values: Any) -> Any:
    return np.maximum.accumulate(values, axis=1) if isinstance(values, np.ndarray) else lax.cummax(values, axis=1)
