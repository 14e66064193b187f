"""softmax(q kᵀ) v, in tiles: neither the scores nor the masked half of them are ever whole."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxref.kernels.attention.formula import softcap
from jaxref.kernels.attention.operands import Heads, Operands, Visibility
from jaxref.kernels.cache import KVCache
from jaxref.kernels.precision import einsum, largest
from jaxref.kernels.tiles import round_up, tiles

MANY_HEADS = 256  # of all the rows of a batch, which keep a GPU's products busy however few queries each has


class RunningSoftmax(NamedTuple):
    """The keys seen so far: the attention output is `weighted / total`, and both are scaled by exp(-peak)."""

    peak: Float[Array, "batch key_heads rows"]
    total: Float[Array, "batch key_heads rows"]
    weighted: Float[Array, "batch key_heads rows value_dim"]

    def add(self, scores: Float[Array, "batch key_heads rows keys"], values: Array) -> "RunningSoftmax":
        peak = lax.stop_gradient(jnp.maximum(self.peak, scores.max(axis=-1)))
        weights, fade = jnp.exp(scores - peak[..., None]), jnp.exp(self.peak - peak)
        weighted = self.weighted * fade[..., None] + _weighted(weights, values)
        return RunningSoftmax(peak, self.total * fade + weights.sum(axis=-1), weighted)

    @property
    def output(self) -> Float[Array, "batch key_heads rows value_dim"]:
        return self.weighted / self.total[..., None]


# Takes cached rows, their positions as [batch, keys], and which of them exist, unless all do.
AddKeys = Callable[[RunningSoftmax, KVCache, Array, Array | None], RunningSoftmax]
Arrays = TypeVar("Arrays")


def attend(given: Operands, at: Callable[..., Array]) -> Heads:
    """As `formula.plain`, over the `past` rows before the first query and this call's `fresh` rows."""
    queries, fresh, past, visibility = given.queries, given.rows, given.cache, given.visibility
    cap, sinks, value_dim, compressed = given.softcap, given.sinks, given.value_dim, given.compressed
    (batch, time, heads, dim), key_heads, start = queries.shape, fresh.keys.shape[1], visibility.positions[:, 0]
    value_width = fresh.values.shape[-1] if fresh.values is not None else value_dim or dim
    fresh, group = KVCache(fresh.keys, fresh.values), heads // key_heads

    def key_adder(
        rows: Float[Array, "batch key_heads rows dim"], visibility: Visibility, site: str = "scores"
    ) -> AddKeys:
        def add_keys(
            softmax: RunningSoftmax, cached: KVCache, positions: Array, exists: Array | None
        ) -> RunningSoftmax:
            products, sees = _dots(rows, cached.keys), visibility.sees(positions)
            scores = at(site, softcap(products, cap), uncapped=products)
            values = cached.keys[..., :value_width] if cached.values is None else cached.values
            sees = visibility.by_head(sees if exists is None else exists[:, None] & sees, positions).repeat(group, 2)
            if exists is None:
                return softmax.add(_masked(scores, sees), values)
            # A weight of 0 does not silence a NaN that an abandoned call left beyond the length.
            return softmax.add(jnp.where(sees, scores, -jnp.inf), jnp.where(exists[:, None, :, None], values, 0))

        return add_keys

    def after_past(rows: Array, visibility: Visibility) -> RunningSoftmax:
        own_sinks = None if sinks is None else jnp.tile(sinks.reshape(key_heads, group), rows.shape[2] // group)
        softmax = _start_softmax(rows, value_width, own_sinks)
        size, zero = tiles().keys_for_one_query if time == 1 else tiles().keys, jnp.zeros_like(start)
        if compressed is not None and (groups := visibility.compressed):
            add_keys, last = key_adder(rows, groups, "compressed_scores"), groups.positions[:, -1]
            softmax = _over_key_tiles(add_keys, softmax, KVCache(compressed), size, zero, zero, last)
        if past is None:
            return softmax
        first = visibility.earliest.min(axis=1)
        return _over_key_tiles(key_adder(rows, visibility), softmax, past, size, zero, first, start - 1)

    def unrolled(rows: Array, size: int) -> Array:
        """Each tile of queries meets all its fresh keys in one product."""
        softmax, outputs = after_past(rows, visibility), []
        for begin in range(0, time, size):
            end, first = min(begin + size, time), max(0, begin - visibility.reach)
            own_rows, own_softmax = _sliced((rows, softmax), begin * group, end * group)
            add_keys = key_adder(own_rows, visibility.of_queries(slice(begin, end)))
            stop = end if visibility.ahead is None else time
            positions = visibility.positions[:, first:stop]
            outputs.append(add_keys(own_softmax, _sliced(fresh, first, stop), positions, None).output)
        return jnp.concatenate(outputs, axis=2)

    def looped(rows: Array, size: int) -> Array:
        """The program does not grow with the length."""

        @jax.checkpoint
        def query_tile(tile: tuple[Array, Array]) -> Array:
            own = tile[0], visibility.of_queries(tile[1])
            first, last = own[1].earliest.min(axis=1), own[1].latest.max(axis=1)
            return _over_key_tiles(key_adder(*own), after_past(*own), fresh, size, start, first, last).output

        padded = round_up(time, size)
        rows = jnp.pad(rows, [(0, 0), (0, 0), (0, (padded - time) * group), (0, 0)])
        stacked = jnp.moveaxis(rows.reshape(batch, key_heads, -1, size * group, dim), 2, 0)
        indices = jnp.minimum(jnp.arange(padded, dtype=jnp.int32), time - 1).reshape(-1, size)
        outputs = jnp.moveaxis(lax.map(query_tile, (stacked, indices)), 0, 2)
        return outputs.reshape(batch, key_heads, -1, value_width)[:, :, : time * group]

    rows = queries.reshape(batch, time, key_heads, group, dim).swapaxes(1, 2).reshape(batch, key_heads, -1, dim)
    mixed = unrolled(rows, tiles().queries) if time <= tiles().chunk else looped(rows, tiles().keys)
    return mixed.reshape(batch, key_heads, time, -1).swapaxes(1, 2).reshape(batch, time, heads, value_width)


def _is_summed_plainly(rows: Array) -> bool:
    batch, key_heads, count, _ = rows.shape
    return count <= tiles().rows_summed_plainly and batch * key_heads < MANY_HEADS


def _dots(rows: Array, keys: Array) -> Float[Array, "batch key_heads rows keys"]:
    if _is_summed_plainly(rows):
        return (rows[:, :, :, None] * keys[:, :, None]).sum(axis=-1)
    return einsum("bhrd,bhkd->bhrk", rows, keys)


def _weighted(weights: Array, values: Array) -> Float[Array, "batch key_heads rows value_dim"]:
    if _is_summed_plainly(weights):
        return (weights[..., None] * values[:, :, None]).sum(axis=-2)
    return einsum("bhrk,bhkd->bhrd", weights, values)


@jax.custom_jvp
def _masked(scores: Array, sees: Array) -> Array:
    """A masked score has the weight 0, which silences its derivative. So the backward pass need keep no mask."""
    return jnp.where(sees, scores, -jnp.inf)


_masked.defjvp(lambda primals, tangents: (_masked(*primals), tangents[0]))


def _sliced(arrays: Arrays, begin: int, end: int) -> Arrays:
    return jax.tree.map(lambda array: array[:, :, begin:end], arrays)


def _start_softmax(rows: Array, value_dim: int, sinks: Float[Array, "key_heads rows"] | None) -> RunningSoftmax:
    zeros = jnp.zeros(rows.shape[:-1], rows.dtype)
    weighted = jnp.zeros((*zeros.shape, value_dim), rows.dtype)
    # Not -inf, or a tile in which a query sees no key would give exp(-inf + inf).
    limit = largest(rows.dtype)
    if sinks is None:
        return RunningSoftmax(zeros - limit, zeros, weighted)
    peak = zeros + lax.stop_gradient(sinks).clip(-limit, limit)
    return RunningSoftmax(peak, jnp.exp(sinks - peak), weighted)


def _over_key_tiles(
    add_keys: AddKeys,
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
