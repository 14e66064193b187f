"""Grouped-query attention."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxref.hooks.arithmetic import Engine
from jaxref.kernels.tiled_attention import Visibility, attend
from jaxref.layers.indexer import index_keys
from jaxref.layers.linear import linear
from jaxref.layers.norm import rms_norm
from jaxref.layers.rope import angles, rotate
from jaxref.spec import Attention, Norm
from jaxref.state import KVCache, Span
from jaxref.weights.matrix import Weights


def attention(
    spec: Attention,
    norm: Norm,
    weights: Weights,
    cache: KVCache | None,
    x: Float[Array, "batch time width"],
    span: Span,
    engine: Engine,
) -> tuple[Float[Array, "batch time width"], KVCache]:
    """Returns the output, and the rows that these tokens add to the cache."""
    batch, time, _ = x.shape
    mixer_in = engine.operand("mixer_in", x)

    def heads_of(role: str) -> Float[Array, "batch time heads dim"]:
        y = linear(mixer_in, weights[role], weights.get(f"{role}_bias"))
        gain = weights.get(f"{role}_norm")
        if gain is not None and spec.qk_norm == "projection":
            y = rms_norm(norm, y, gain)
        y = y.reshape(batch, time, -1, spec.head_dim)
        return rms_norm(norm, y, gain) if gain is not None and spec.qk_norm == "head" else y

    queries, keys, values = heads_of("query"), heads_of("key"), heads_of("value")
    if spec.rope:
        angle = engine.tap("angle", angles(spec.rope, span.positions, x.dtype))
        queries, keys = rotate(spec.rope, queries, angle), rotate(spec.rope, keys, angle)
    if spec.qk_norm == "unit":
        queries, keys = rms_norm(norm, queries), rms_norm(norm, keys)
    if spec.temperature:
        intervals = ((span.positions + 1) // spec.temperature.interval).astype(x.dtype)
        queries *= (1 + spec.temperature.scale * jnp.log1p(intervals))[..., None, None]

    fresh = KVCache(engine.cached("key", keys).swapaxes(1, 2), engine.cached("value", values).swapaxes(1, 2))
    selection = None
    if spec.indexer:
        selection, index_rows, spoilt = index_keys(spec, norm, weights, cache, mixer_in, span)
        queries = jnp.where(spoilt[..., None, None], jnp.nan, queries)
        fresh = fresh.replace(index_keys=index_rows)
    sinks = _by_key_head(spec, weights["sinks"].astype(x.dtype)[:, None])[..., 0] if spec.sinks else None
    visibility = Visibility(spec.window, spec.chunk, selection)
    queries = _by_key_head(spec, engine.tap("query", queries) * spec.scale)
    mixed = attend(queries, fresh, cache, span.start, visibility, cap=spec.softcap, sinks=sinks, tap=engine.tap)
    mixed = _by_head(spec, mixed)

    if spec.gate:
        gate = linear(mixer_in, weights["output_gate"], weights.get("output_gate_bias"))
        mixed *= jax.nn.sigmoid(gate).reshape(batch, time, spec.heads, -1)
    mixer_out = engine.operand("mixer_out", mixed.reshape(batch, time, -1))
    return linear(mixer_out, weights["output"], weights.get("output_bias")), fresh


def _by_key_head(spec: Attention, x: Float[Array, "*shape heads dim"]) -> Float[Array, "*shape key_heads group dim"]:
    if spec.head_order == "grouped":
        return x.reshape(*x.shape[:-2], spec.key_heads, -1, x.shape[-1])
    return x.reshape(*x.shape[:-2], -1, spec.key_heads, x.shape[-1]).swapaxes(-2, -3)


def _by_head(spec: Attention, x: Float[Array, "*shape key_heads group dim"]) -> Float[Array, "*shape heads dim"]:
    ordered = x if spec.head_order == "grouped" else x.swapaxes(-2, -3)
    return ordered.reshape(*x.shape[:-3], spec.heads, x.shape[-1])
