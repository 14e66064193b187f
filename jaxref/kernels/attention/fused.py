"""Attention in float64 as one Pallas kernel, whose scores never leave the GPU's registers."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxref.kernels.attention.formula import softcap
from jaxref.kernels.attention.operands import Operands, Visibility
from jaxref.kernels.fusing import device_has_kernels, result_like, triton_settings
from jaxref.kernels.precision import HIGHEST
from jaxref.kernels.span import pad_time
from jaxref.kernels.tiles import round_up

FEWEST_QUERIES = 64


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# By the width of a head. Wider heads overflow the registers, and are faster in the tiled form.
TILINGS = {
    16: Tiling(64, 32, 4, 3),
    32: Tiling(64, 32, 4, 3),
    64: Tiling(64, 32, 4, 3),
    128: Tiling(32, 32, 4, 2),
}
# A backward pass takes few rows, which only smaller tiles spread evenly over the GPU.
TILINGS_WITH_TOTALS = TILINGS | {64: Tiling(32, 64, 4, 2)}


class Attended(NamedTuple):
    heads: Float[Array, "batch time heads dim"]
    log_total: Float[Array, "batch heads time"] | Any = None  # log Σ exp(score), for a backward pass


def handles(given: Operands) -> bool:
    (_, time, _, dim), values = given.queries.shape, given.rows.values
    chooses = given.visibility.groups is not None or given.visibility.head_keys is not None
    plain = values is not None and values.shape[-1] == dim and not chooses
    fits = dim in TILINGS and given.queries.dtype == jnp.float64 and time >= FEWEST_QUERIES
    return plain and given.compressed is None and fits and device_has_kernels()


def attend(
    queries: Float[Array, "batch time heads dim"],
    keys: Float[Array, "batch key_heads keys dim"],
    values: Float[Array, "batch key_heads keys dim"],
    visibility: Visibility,
    cap: float | None,
    sinks: Float[Array, " heads"] | None,
    *,
    with_totals: bool = False,
    interpret: bool = False,
) -> Attended:
    """As `formula.plain`, where row j of the keys is position j. It has no derivative."""
    from jax.experimental import pallas  # slow to import

    batch, time, heads, dim = queries.shape
    tiling = (TILINGS_WITH_TOTALS if with_totals else TILINGS)[dim]
    queries, keys, values, visibility = padded(queries, keys, values, visibility, tiling.queries, tiling.keys)
    tiles, length, group = queries.shape[1] // tiling.queries, keys.shape[2], heads // keys.shape[1]
    # Triton takes the float32 exponential of a weakly typed array, so the type is named.
    sinks = jnp.full(heads, -jnp.inf if sinks is None else sinks, queries.dtype)

    # The last tiles of queries see the most keys, so they are started first.
    own = pallas.BlockSpec((None, tiling.queries, None, dim), lambda head, row, tile: (row, tiles - 1 - tile, head, 0))
    bounds = pallas.BlockSpec((None, tiling.queries), lambda head, row, tile: (row, tiles - 1 - tile))
    cached = pallas.BlockSpec(
        (None, None, length, dim), lambda head, row, tile: (row, lax.div(head, jnp.int32(group)), 0, 0)
    )
    totals = pallas.BlockSpec((None, None, tiling.queries), lambda head, row, tile: (row, head, tiles - 1 - tile))
    shapes = [queries.shape, (batch, heads, queries.shape[1])][: 1 + with_totals]
    out, *log_total = pallas.pallas_call(
        functools.partial(_kernel, tiling.keys, cap),
        [result_like(shape, queries.dtype) for shape in shapes],
        grid=(heads, batch, tiles),
        in_specs=[own, cached, cached, bounds, bounds, pallas.BlockSpec((1,), lambda head, row, tile: (head,))],
        out_specs=[own, totals][: len(shapes)],
        compiler_params=triton_settings(tiling.warps, tiling.stages),
        interpret=interpret,
        name="attention",
    )(queries, keys, values, visibility.earliest, visibility.latest, sinks)
    return Attended(out[:, :time], *(each[..., :time] for each in log_total))


def padded(
    queries: Array, keys: Array, values: Array, visibility: Visibility, query_tile: int, key_tile: int
) -> tuple[Array, Array, Array, Visibility]:
    """To whole tiles, with zeros. The added queries see what the last one does."""
    time, steps = queries.shape[1], round_up(queries.shape[1], query_tile)
    keys, values = (jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % key_tile), (0, 0)]) for x in (keys, values))
    index = jnp.arange(steps, dtype=jnp.int32).clip(max=time - 1)
    return pad_time(queries, steps), keys, values, visibility.of_queries(index)


def _kernel(size: int, cap: float | None, *references: Any) -> None:
    """One head's tile of queries meets the keys that it can see, `size` at a time, with a running softmax."""
    from jax.experimental import pallas

    queries, keys, values, earliest, latest, sink, out, *log_total = references
    queries, earliest, latest, largest = queries[...], earliest[...], latest[...], float(jnp.finfo(jnp.float64).max)

    def add_keys(masked: bool, tile: Array, softmax: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (peak, total, weighted), rows = softmax, pallas.ds(tile * size, size)
        scores = softcap(jnp.dot(queries, keys[rows, :].T, precision=HIGHEST), cap)
        if masked:
            at = (tile * size + jnp.arange(size, dtype=jnp.int32))[None]
            scores = jnp.where((at >= earliest[:, None]) & (at <= latest[:, None]), scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, fade = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        weighted = weighted * fade[:, None] + jnp.dot(weights, values[rows, :], precision=HIGHEST)
        return new_peak, total * fade + weights.sum(axis=1), weighted

    def tile_of(position: Array) -> Array:
        return lax.div(position, jnp.int32(size))

    # Only the tiles at the two edges need a mask.
    first, end = tile_of(earliest.min()), tile_of(latest.max()) + 1
    clear = jnp.minimum(tile_of(earliest.max() + size - 1), end)
    diagonal = jnp.maximum(tile_of(latest.min() + 1), clear)
    sink = jnp.broadcast_to(sink[...], latest.shape)
    peak = sink.clip(-largest, largest)
    softmax = peak, jnp.exp(sink - peak), jnp.zeros_like(queries)
    for masked, start, stop in ((True, first, clear), (False, clear, diagonal), (True, diagonal, end)):
        softmax = lax.fori_loop(start, stop, functools.partial(add_keys, masked), softmax)
    out[...] = softmax[2] * (1 / softmax[1])[:, None]
    if log_total:
        log_total[0][...] = softmax[0] + jnp.log(softmax[1])
