"""softmax(q kᵀ) v, in tiles: neither the scores nor the masked half of them are ever whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxref.layers.activations import softcap
from jaxref.precision import einsum
from jaxref.state import KVCache
from jaxref.tuning import round_up, tiles

# Given which queries of the call a tile holds, and their positions, a test of key positions: [batch, queries, keys].
Selection = Callable[[Int[Array, " queries"], Int[Array, "batch queries"]], Callable[[Array], Array]]


@dataclass(frozen=True)
class Visibility:
    """Which keys a query sees. All are at or before its own position."""

    window: int | None = None
    chunk: int | None = None
    selection: Selection | None = None

    def earliest(self, query: Array) -> Array:
        first = jnp.zeros_like(query)
        if self.window is not None:
            first = jnp.maximum(first, query - self.window + 1)
        if self.chunk is not None:
            first = jnp.maximum(first, query - query % self.chunk)
        return first


class RunningSoftmax(NamedTuple):
    """The keys seen so far: the attention output is `weighted / total`, and both are scaled by exp(-peak)."""

    peak: Float[Array, "batch key_heads rows"]
    total: Float[Array, "batch key_heads rows"]
    weighted: Float[Array, "batch key_heads rows value_dim"]

    def add(self, scores: Float[Array, "batch key_heads rows keys"], values: Array) -> "RunningSoftmax":
        peak = lax.stop_gradient(jnp.maximum(self.peak, scores.max(axis=-1)))
        weights, fade = jnp.exp(scores - peak[..., None]), jnp.exp(self.peak - peak)
        weighted = self.weighted * fade[..., None] + einsum("bhrk,bhkd->bhrd", weights, values)
        return RunningSoftmax(peak, self.total * fade + weights.sum(axis=-1), weighted)


def attend(
    queries: Float[Array, "batch time key_heads group dim"],
    fresh: KVCache,
    past: KVCache | None,
    start: Int[Array, " batch"],
    visibility: Visibility,
    *,
    cap: float | None = None,
    sinks: Float[Array, "key_heads group"] | None = None,
    value_dim: int | None = None,
) -> Float[Array, "batch time key_heads group value_dim"]:
    """Attends from scaled queries at `start` onwards to the `past` rows before it, and to this call's `fresh` rows.

    A sink is one more score in the softmax, with no value. Without `values`, the first `value_dim` channels of a key
    are its value.
    """
    batch, time, key_heads, group, dim = queries.shape
    value_width = fresh.values.shape[-1] if fresh.values is not None else value_dim or dim
    size = -(-time // -(-time // tiles().queries))
    # The cache's tiles can be longer when there are few queries to multiply them by.
    past_size = tiles().keys * (1 if jax.default_backend() == "cpu" else max(1, min(16, tiles().queries // size)))

    def query_tile(tile: Float[Array, "batch key_heads size group dim"], index: Int[Array, " size"]) -> Array:
        positions = start[:, None] + index
        earliest = visibility.earliest(positions)
        selected = visibility.selection(index, positions) if visibility.selection else None
        rows = tile.reshape(batch, key_heads, size * group, dim)

        def add_keys(
            softmax: RunningSoftmax, cached: KVCache, at: Array, exists: Bool[Array, "batch keys"]
        ) -> RunningSoftmax:
            sees = exists[:, None] & (at[:, None] <= positions[..., None]) & (at[:, None] >= earliest[..., None])
            if selected is not None:
                sees &= selected(at)
            scores = softcap(einsum("bhrd,bhkd->bhrk", rows, cached.keys), cap)
            scores = jnp.where(jnp.repeat(sees, group, axis=1)[:, None], scores, -jnp.inf)
            values = cached.keys[..., :value_width] if cached.values is None else cached.values
            # A weight of 0 does not silence a NaN that an abandoned call left beyond the length.
            return softmax.add(scores, jnp.where(exists[:, None, :, None], values, 0))

        softmax = _start_softmax(rows, value_width, None if sinks is None else jnp.tile(sinks, (1, size)))
        first, last = earliest[:, 0], positions[:, -1]
        if past is not None:
            softmax = _over_key_tiles(add_keys, softmax, past, past_size, jnp.zeros_like(start), first, start - 1)
        softmax = _over_key_tiles(add_keys, softmax, fresh, size, start, first, last)
        return (softmax.weighted / softmax.total[..., None]).reshape(batch, key_heads, size, group, value_width)

    padded = round_up(time, size)
    stacked = jnp.pad(queries, [(0, 0), (0, padded - time), (0, 0), (0, 0), (0, 0)])
    stacked = stacked.reshape(batch, -1, size, key_heads, group, dim).transpose(1, 0, 3, 2, 4, 5)
    indices = jnp.minimum(jnp.arange(padded, dtype=jnp.int32), time - 1).reshape(-1, size)
    if padded == size:
        out = query_tile(stacked[0], indices[0])[None]
    else:
        out = lax.map(lambda pair: jax.checkpoint(query_tile)(*pair), (stacked, indices))
    return out.transpose(1, 0, 3, 2, 4, 5).reshape(batch, padded, key_heads, group, value_width)[:, :time]


def _start_softmax(rows: Array, value_dim: int, sinks: Float[Array, "key_heads rows"] | None) -> RunningSoftmax:
    zeros = jnp.zeros(rows.shape[:-1], rows.dtype)
    weighted = jnp.zeros((*zeros.shape, value_dim), rows.dtype)
    if sinks is None:
        # Not -inf, or a tile in which a query sees no key would give exp(-inf + inf).
        return RunningSoftmax(zeros + float(jnp.finfo(rows.dtype).min), zeros, weighted)
    peak = zeros + lax.stop_gradient(sinks)
    return RunningSoftmax(peak, jnp.exp(sinks - peak), weighted)


def _over_key_tiles(
    add_keys: Callable[[RunningSoftmax, KVCache, Array, Array], RunningSoftmax],
    softmax: RunningSoftmax,
    cache: KVCache,
    size: int,
    origin: Int[Array, " batch"],
    first: Int[Array, " batch"],
    last: Int[Array, " batch"],
) -> RunningSoftmax:
    """Adds the rows of `cache`, which begins at position `origin`. Tiles outside `first` to `last` cost nothing."""
    cache = KVCache(cache.keys, cache.values)
    length = cache.keys.shape[2]
    size = min(size, length)

    def add_tile(softmax: RunningSoftmax, offset: Array) -> RunningSoftmax:
        begin = jnp.minimum(offset, length - size)  # the last tile may overlap the one before it
        index = begin + jnp.arange(size, dtype=jnp.int32)
        at = origin[:, None] + index
        tile = jax.tree.map(lambda rows: lax.dynamic_slice_in_dim(rows, begin, size, axis=2), cache)
        return add_keys(softmax, tile, at, (index >= offset) & (at <= last[:, None]))

    def visit(softmax: RunningSoftmax, offset: Array) -> tuple[RunningSoftmax, None]:
        needed = ((origin + offset <= last) & (origin + offset + size > first)).any()
        return lax.cond(needed, add_tile, lambda softmax, _: softmax, softmax, offset), None

    if size == length:
        return add_tile(softmax, jnp.int32(0))
    return lax.scan(visit, softmax, jnp.arange(0, length, size, dtype=jnp.int32))[0]
