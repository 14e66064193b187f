"""The attention core, with the masks and layouts that kernels have."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from jaxref.boundary.arrays import as_numpy
from jaxref.boundary.tokens import positive, whole_numbers
from jaxref.errors import InputError
from jaxref.kernels.attention import UNLIMITED, Operands, Visibility, formula, tiled
from jaxref.kernels.cache import KVCache
from jaxref.kernels.watcher import unwatched
from jaxref.ops.operands import broadcasts, by_heads, cap_of, operand, require

SCORES_AT_ONCE = 1 << 23
MOST_PLAIN_SCORES = 1 << 28  # past this, causal attention takes the models' tiles, which skip what is masked


class _Options(NamedTuple):
    scale: float
    causal: bool
    window: int
    chunk: int | None
    cap: float | None


class _Places(NamedTuple):
    """For each query, its sequence's first key and the key after its last, and its own position in that sequence."""

    first: Int[np.ndarray, " time"]
    end: Int[np.ndarray, " time"]
    position: Int[np.ndarray, " time"]


def attention(
    queries: Any,
    keys: Any,
    values: Any,
    *,
    scale: float | None = None,
    window: int | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    causal: bool = True,
    mask: Any = None,
    bias: Any = None,
    lengths: Any = None,
    key_lengths: Any = None,
    return_lse: bool = False,
    dtype: Any = np.float64,
) -> Any:
    """Attention: softmax(softcap(scale q kᵀ) + bias) v.

    The queries stand at the last `time` of the keys' positions. A query that sees no key gives zeros.

    Args:
        queries: [batch, time, heads, dim].
        keys: [batch, length, key heads, dim]. Query head h reads key head h // (heads / key heads).
        values: [batch, length, key heads, value dim].
        scale: What multiplies the scores. The default is 1 / √dim.
        window: A query sees only keys that are fewer than this many positions away.
        chunk: A query sees only the keys of its own chunk of this many positions.
        softcap: A score s becomes softcap tanh(s / softcap).
        sinks: [heads]: one more score for each head, which joins the softmax and has no value.
        causal: A query sees no later key.
        mask: Booleans, true where a query may see a key. They broadcast to [batch, heads, time, length].
        bias: Numbers to add to the scores, which broadcast likewise.
        lengths: The lengths of sequences that are packed along the time axis, which is `np.diff(cu_seqlens)`.
        key_lengths: The lengths of their keys, if those differ.
        return_lse: Also give the natural log-sum-exp of each query's scores and sink.
        dtype: Only in `jaxref.ops.pure`: float64, which needs x64 mode, or float32.

    Returns:
        The output, [batch, time, heads, value dim]. With `return_lse`, a pair of that and [batch, heads, time].
    """
    queries, keys, values = by_heads(queries, keys, values, dtype)
    (batch, time, heads, dim), (_, length, key_heads, _) = queries.shape, keys.shape
    rule = "there are at least as many keys as queries, and " * causal + "the key heads divide the heads"
    require((time <= length or not causal) and heads % key_heads == 0, "queries", queries, "keys", keys, rule)
    require(values.shape[2] == key_heads, "values", values, "keys", keys, "they have the same heads")
    if sinks is not None:
        sinks = operand("sinks", sinks, dtype)
        require(sinks.shape == (heads,), "sinks", sinks, "queries", queries, "there is one sink a head")
    window, chunk = (
        None if size is None else min(positive(name, size), UNLIMITED)
        for name, size in (("window", window), ("chunk", chunk))
    )
    scale = float(dim**-0.5 if scale is None else scale)
    options = _Options(scale, bool(causal), window or UNLIMITED, chunk, cap_of(softcap))
    places, shape = _places(lengths, key_lengths, time, length, causal), (batch, heads, time, length)
    mask = None if mask is None else _by_score("mask", _booleans(mask), shape)
    bias = None if bias is None else _by_score("bias", operand("bias", bias, dtype), shape)

    keys, values = keys.swapaxes(1, 2), values.swapaxes(1, 2)
    as_in_models = causal and mask is None and bias is None and lengths is None and not return_lse
    if as_in_models and batch * heads * time * length > MOST_PLAIN_SCORES:
        return _in_tiles(queries, keys, values, sinks, options)
    output, log_total = _in_blocks(queries, keys, values, sinks, mask, bias, places, options)
    return (output, log_total) if return_lse else output


@jax.jit(static_argnames="options")
def _in_blocks(
    queries: Array, keys: Array, values: Array, sinks: Any, mask: Any, bias: Any, places: _Places, options: _Options
) -> tuple[Array, Array]:
    """The plain form, on a block of queries at a time."""
    (batch, time, heads, _), length = queries.shape, keys.shape[2]
    blocks = min(-(-batch * heads * time * length // SCORES_AT_ONCE), time)
    if blocks == 1:
        return _plain(queries, keys, values, sinks, mask, bias, places, options)

    @jax.checkpoint
    def block(rows: Array) -> tuple[Array, Array]:
        own_mask, own_bias = jax.tree.map(lambda each: each if each.shape[2] == 1 else each[:, :, rows], (mask, bias))
        own_places = jax.tree.map(lambda each: each[rows], places)
        return _plain(queries[:, rows], keys, values, sinks, own_mask, own_bias, own_places, options)

    rows = jnp.minimum(jnp.arange(time + -time % blocks, dtype=jnp.int32), time - 1)
    outputs, log_totals = lax.map(block, rows.reshape(blocks, -1))
    output = jnp.moveaxis(outputs, 0, 1).reshape(batch, len(rows), heads, -1)
    return output[:, :time], jnp.moveaxis(log_totals, 0, 2).reshape(batch, heads, -1)[..., :time]


def _plain(
    queries: Array, keys: Array, values: Array, sinks: Any, mask: Any, bias: Any, places: _Places, options: _Options
) -> tuple[Array, Array]:
    """The output and the log-sum-exp. A query that sees no key gives zeros, and a log-sum-exp of -inf."""
    sees, found = _sees(places, keys.shape[2], options)[None, None], dict[str, Array]()

    def at(name: str, value: Array, **_: Any) -> Array:
        if name != "scores":
            return value
        # The scale follows the product, as in fused kernels, so that a measured floor does not round scaled queries.
        scores = formula.softcap(value * options.scale, options.cap)
        scores = jnp.where(sees if mask is None else sees & mask, scores if bias is None else scores + bias, -jnp.inf)
        blind = (scores == -jnp.inf).all(axis=-1, keepdims=True)
        found.update(blind=blind[..., 0], scores=jnp.where(blind, 0, scores))
        return found["scores"]

    output = formula.plain(queries, keys, values, jnp.ones((1, 1, 1), bool), None, sinks, at)
    log_total = jnp.where(found["blind"], -jnp.inf, jax.nn.logsumexp(found["scores"], axis=-1))
    if sinks is not None:
        log_total = jnp.logaddexp(log_total, sinks[None, :, None])
    return jnp.where(found["blind"].swapaxes(1, 2)[..., None], 0, output), log_total


def _sees(places: _Places, length: int, options: _Options) -> Array:
    first, end, position = (each[:, None] for each in places)
    index = jnp.arange(length, dtype=jnp.int32)[None]
    behind = position - (index - first)
    sees = (index >= first) & (index < end) & (jnp.abs(behind) < options.window)
    if options.chunk:
        sees &= (index - first) // options.chunk == position // options.chunk
    return sees & (behind >= 0) if options.causal else sees


@jax.jit(static_argnames="options")
def _in_tiles(queries: Array, keys: Array, values: Array, sinks: Array | None, options: _Options) -> Array:
    (batch, time, _, _), length = queries.shape, keys.shape[2]
    positions = jnp.tile(jnp.arange(length - time, length, dtype=jnp.int32), (batch, 1))
    visibility = Visibility(positions, options.window, options.chunk)
    fresh, past = KVCache(keys[:, :, -time:], values[:, :, -time:]), KVCache(keys, values) if length > time else None
    return tiled.attend(Operands(queries * options.scale, fresh, past, visibility, options.cap, sinks), unwatched)


def _places(lengths: Any, key_lengths: Any, time: int, length: int, causal: bool) -> _Places:
    if lengths is None and key_lengths is not None:
        raise InputError("key_lengths needs lengths, which counts each sequence's queries")
    own = np.array([time]) if lengths is None else _counts("lengths", lengths, time, "queries")
    theirs = np.array([length])
    if lengths is not None:
        theirs = _counts("key_lengths", lengths if key_lengths is None else key_lengths, length, "keys")
    if len(own) != len(theirs):
        raise InputError(f"lengths counts {len(own)} sequences, and key_lengths {len(theirs)}")
    if causal and (own > theirs).any():
        raise InputError("in causal attention each sequence needs at least as many keys as queries")
    first, end = (theirs.cumsum() - theirs).repeat(own), theirs.cumsum().repeat(own)
    position = np.arange(time) + (theirs - own.cumsum()).repeat(own)
    return _Places(*(each.astype(np.int32) for each in (first, end, position)))


def _counts(name: str, given: Any, total: int, counted: str) -> np.ndarray:
    counts = whole_numbers(name, given).astype(np.int64)
    if counts.ndim != 1 or counts.min() < 0 or counts.sum() != total:
        raise InputError(f"{name} must list each sequence's length, and add up to the {total} {counted}")
    return counts


def _booleans(mask: Any) -> Array:
    mask = mask if isinstance(mask, Array) else as_numpy("mask", mask)
    if mask.dtype != bool:
        raise InputError(f"mask must be booleans, true where a query sees a key, not {mask.dtype}: numbers go in bias")
    return jnp.array(mask)


def _by_score(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    if not broadcasts(array, shape):
        raise InputError(f"{name} has the shape {array.shape}, which does not fit [batch, heads, time, keys]: {shape}")
    return array.reshape((1,) * (4 - array.ndim) + array.shape)
