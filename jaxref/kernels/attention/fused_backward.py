"""The gradients of `fused.attend`, as two Pallas kernels.

With the pattern P = exp(scores - log total), and G the gradient of the output O:

    values' = Pᵀ G        scores' = P (G vᵀ - Σ G O)        queries' = scores' k        keys' = scores'ᵀ q

The first computes P again, sums over the queries, and writes out scores'. The second sums that over the keys. So no two
threads add to one place, and every run gives the same.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxref.kernels.attention.formula import softcap
from jaxref.kernels.attention.fused import Attended, padded
from jaxref.kernels.attention.operands import Heads, Operands, Visibility
from jaxref.kernels.fusing import result_like, triton_settings
from jaxref.kernels.precision import HIGHEST
from jaxref.kernels.span import pad_time

TILE, WARPS = 32, 4  # of queries and of keys, in both kernels, so the second reads only what the first wrote
WIDEST_HEAD, MOST_SCORES = 64, 1 << 28  # past the first the tiled form is faster, and past the second it is smaller

dot = functools.partial(jnp.dot, precision=HIGHEST)


class ByQuery(NamedTuple):
    queries: Float[Array, "batch time heads dim"]
    gradient: Float[Array, "batch time heads dim"]  # of the output
    log_total: Float[Array, "batch heads time"]
    mean: Float[Array, "batch heads time"]  # Σ G O
    earliest: Int[Array, "batch time"]
    latest: Int[Array, "batch time"]


def handles(given: Operands) -> bool:
    batch, time, heads, dim = given.queries.shape
    return dim <= WIDEST_HEAD and batch * heads * time * (given.cache or given.rows).keys.shape[2] <= MOST_SCORES


def gradients(
    queries: Float[Array, "batch time heads dim"],
    keys: Float[Array, "batch key_heads keys dim"],
    values: Float[Array, "batch key_heads keys dim"],
    visibility: Visibility,
    cap: float | None,
    sinks: Float[Array, " heads"] | None,
    attended: Attended,
    gradient: Heads,
) -> tuple[Array, Array, Array, Array | None]:
    """Of the queries, the keys, the values and the sinks."""
    from jax.experimental import pallas  # slow to import

    (batch, time, heads, dim), (_, key_heads, count, _) = queries.shape, keys.shape
    mean = (gradient * attended.heads).sum(axis=-1).mT
    of_sinks = None if sinks is None else -(jnp.exp(sinks[:, None] - attended.log_total) * mean).sum(axis=(0, 2))

    queries, keys, values, visibility = padded(queries, keys, values, visibility, TILE, TILE)
    steps, length, group = queries.shape[1], keys.shape[2], heads // key_heads
    log_total, mean = (jnp.pad(x, [(0, 0), (0, 0), (0, steps - time)]) for x in (attended.log_total, mean))
    by_query = ByQuery(queries, pad_time(gradient, steps), log_total, mean, visibility.earliest, visibility.latest)

    def of_queries(size: int, place: Any) -> Any:
        vectors = pallas.BlockSpec((None, size, None, dim), lambda head, row, tile: (row, place(tile), head, 0))
        numbers = pallas.BlockSpec((None, None, size), lambda head, row, tile: (row, head, place(tile)))
        bounds = pallas.BlockSpec((None, size), lambda head, row, tile: (row, place(tile)))
        return ByQuery._make([vectors, vectors, numbers, numbers, bounds, bounds])

    def of_keys(size: int, place: Any, group: int, width: int = dim) -> Any:
        shape = None, None, size, width
        return pallas.BlockSpec(shape, lambda head, row, tile: (row, lax.div(head, jnp.int32(group)), place(tile), 0))

    like, settings = functools.partial(result_like, dtype=queries.dtype), triton_settings(WARPS, stages=2)
    own, widths = of_keys(TILE, lambda tile: tile, group), (dim, dim, steps)
    own_range = pallas.BlockSpec((None, None, 2), lambda head, row, tile: (row, tile, 0))
    *of_rows, slopes = pallas.pallas_call(
        functools.partial(_key_gradients, cap),
        [like((batch, heads, length, width)) for width in widths],
        grid=(heads, batch, length // TILE),
        in_specs=[of_queries(steps, lambda _: 0), own, own, own_range],
        out_specs=[of_keys(TILE, lambda tile: tile, 1, width) for width in widths],
        compiler_params=settings,
        name="key_gradients",
    )(by_query, keys, values, _tiles_that_see(visibility, length))
    of_rows = [x.reshape(batch, key_heads, group, length, dim).sum(axis=2)[:, :, :count] for x in of_rows]

    # The last tiles of queries see the most keys, so they are started first.
    last = steps // TILE - 1
    own = of_queries(TILE, lambda tile: last - tile)
    columns = pallas.BlockSpec((None, None, length, TILE), lambda head, row, tile: (row, head, 0, last - tile))
    of_all_queries = pallas.pallas_call(
        _query_gradient,
        like(queries.shape),
        grid=(heads, batch, last + 1),
        in_specs=[columns, of_keys(length, lambda _: 0, group), own.earliest, own.latest],
        out_specs=own.queries,
        compiler_params=settings,
        name="query_gradient",
    )(slopes, keys, by_query.earliest, by_query.latest)
    return of_all_queries[:, :time], of_rows[0], of_rows[1], of_sinks


def _tiles_that_see(visibility: Visibility, keys: int) -> Int[Array, "batch key_tiles 2"]:
    """For each tile of keys, the first tile of queries that sees any of it, and the one after the last."""
    earliest, latest = (x.reshape(len(x), 1, -1, TILE) for x in (visibility.earliest, visibility.latest))
    first = jnp.arange(0, keys, TILE, dtype=jnp.int32)[:, None]
    sees = (earliest.min(axis=-1) < first + TILE) & (latest.max(axis=-1) >= first)
    index = jnp.arange(sees.shape[-1], dtype=jnp.int32)
    return jnp.stack([jnp.where(sees, index, len(index)).min(axis=-1), jnp.where(sees, index + 1, 0).max(axis=-1)], -1)


def _key_gradients(cap: float | None, by_query: ByQuery, *references: Any) -> None:
    """One tile of keys meets the queries that see it. P and scores' have a row for each key."""
    from jax.experimental import pallas

    keys, values, tiles, of_keys, of_values, of_scores = references
    keys, values = keys[...], values[...]
    at = (pallas.program_id(2) * TILE + jnp.arange(TILE, dtype=jnp.int32))[:, None]

    def add(tile: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        span = pallas.ds(tile * TILE, TILE)
        own = ByQuery(*(each[span] for each in by_query))
        scores, sees = softcap(dot(keys, own.queries.T), cap), (at >= own.earliest[None]) & (at <= own.latest[None])
        pattern = jnp.exp(jnp.where(sees, scores - own.log_total[None], -jnp.inf))
        slopes = pattern * (dot(values, own.gradient.T) - own.mean[None])
        of_scores[:, span] = slopes = slopes if cap is None else slopes * (1 - (scores / cap) ** 2)
        return totals[0] + dot(slopes, own.queries), totals[1] + dot(pattern, own.gradient)

    of_keys[...], of_values[...] = lax.fori_loop(tiles[0], tiles[1], add, (jnp.zeros_like(keys),) * 2)


def _query_gradient(slopes: Any, keys: Any, earliest: Any, latest: Any, out: Any) -> None:
    from jax.experimental import pallas

    def add(tile: Array, total: Array) -> Array:
        rows = pallas.ds(tile * TILE, TILE)
        return total + dot(slopes[rows, :].T, keys[rows, :])

    first, last = (lax.div(position, jnp.int32(TILE)) for position in (earliest[...].min(), latest[...].max()))
    out[...] = lax.fori_loop(first, last + 1, add, jnp.zeros(out.shape, out.dtype))
