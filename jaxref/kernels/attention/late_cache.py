"""A cache that only decoding reads: a prompt's queries meet exact rows, and later ones the rounded rows.

One softmax serves both. Each row has its exact channels and then its rounded ones, and a query is zero in the half that
it must not read.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxref.kernels.attention.operands import Heads, Operands
from jaxref.kernels.cache import KVCache
from jaxref.kernels.watcher import Watcher


class LateCache(NamedTuple):
    position: int  # of the first query that reads rounded rows
    stored: Callable[[str, Array], Array]  # takes "key" or "value", and [batch, time, heads, dim]

    def both(self, call: str, rows: Array) -> list[Array]:
        """Rows of a cache, [batch, heads, time, dim], exact and rounded."""
        return [rows, self.stored(call, rows.swapaxes(1, 2)).swapaxes(1, 2)]


class DoubledRows(KVCache):
    """Rows that have both halves already, as those do which another layer has left."""


def as_read(rows: KVCache | None, at: Watcher, value_dim: int | None = None) -> KVCache | None:
    """Rows as this layer's queries would read them."""
    if (late := at.late_cache) is None or rows is None or isinstance(rows, DoubledRows):
        return rows
    keys = late.both("key", rows.keys)
    values = [each[..., :value_dim] for each in keys] if rows.values is None else late.both("value", rows.values)
    return DoubledRows(jnp.concatenate(keys, axis=-1), jnp.concatenate(values, axis=-1))


def through_cache(form: Callable[[Operands, Watcher], Heads], given: Operands, at: Watcher) -> Heads:
    """Attends by `form`, to the rows that each query is to read."""
    if (late := at.late_cache) is None:
        return form(given, at)
    depths = at.span.slots if at.span.depths is None else at.span.depths
    decodes = (depths >= late.position)[..., None, None]
    doubled = given.replace(
        queries=jnp.concatenate([jnp.where(decodes, 0, given.queries), jnp.where(decodes, given.queries, 0)], axis=-1),
        rows=as_read(given.rows, at, given.value_dim),
        cache=as_read(given.cache, at, given.value_dim),
        value_dim=None,
        compressed=None if given.compressed is None else jnp.concatenate(late.both("value", given.compressed), axis=-1),
    )
    exact, rounded = jnp.split(form(doubled, at), 2, axis=-1)
    return jnp.where(decodes, rounded, exact)
