"""The attention core and the gated delta rule, as the models compute them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxref.errors import InputError
from jaxref.hooks.scope import unwatched
from jaxref.kernels import attention as written, delta_rule, tiled_attention
from jaxref.kernels.attention import UNLIMITED, Visibility
from jaxref.kernels.cache import KVCache
from jaxref.ops.operands import operand
from jaxref.tokens import positive

# The plain forms serve while their largest array, of all the scores or all the memories, is at most this large.
MOST_PLAIN_ELEMENTS = 1 << 24


def _require(fits: bool, name: str, array: Array, other_name: str, other: Array, layout: str) -> None:
    if not fits:
        raise InputError(
            f"{name} has the shape {array.shape}, which does not fit {other_name}'s {other.shape}: {layout}"
        )


def _by_heads(queries: Any, keys: Any, values: Any, dtype: Any) -> tuple[Array, Array, Array]:
    q, k, v = operand("queries", queries, dtype), operand("keys", keys, dtype), operand("values", values, dtype)
    layout = "each is [batch, time, heads, dim], and not empty"
    _require(
        q.ndim == k.ndim == 4 and q.size > 0 < k.size and q.shape[::3] == k.shape[::3], "queries", q, "keys", k, layout
    )
    _require(v.ndim == 4 and v.size > 0 and v.shape[:3] == k.shape[:3], "values", v, "keys", k, layout)
    return q, k, v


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
    dtype: Any = np.float64,
) -> Float[Array, "batch time heads value_dim"]:
    """Causal softmax(scale q kᵀ) v. The queries stand at the last of the keys' positions."""
    queries, keys, values = _by_heads(queries, keys, values, dtype)
    (_, time, heads, dim), (_, length, key_heads, _) = queries.shape, keys.shape
    rule = "there are at least as many keys as queries, and the key heads divide the heads"
    _require(time <= length and heads % key_heads == 0, "queries", queries, "keys", keys, rule)
    if sinks is not None:
        sinks = operand("sinks", sinks, dtype)
        _require(sinks.shape == (heads,), "sinks", sinks, "queries", queries, "there is one sink a head")
    if softcap is not None and not 0 < softcap < np.inf:
        raise InputError(f"softcap must be a positive number, not {softcap!r}")
    window, chunk = (
        None if size is None else positive(name, size) for name, size in (("window", window), ("chunk", chunk))
    )
    queries *= float(dim**-0.5 if scale is None else scale)
    return _attention(queries, keys.swapaxes(1, 2), values.swapaxes(1, 2), sinks, window, chunk, softcap)


@jax.jit(static_argnames=("window", "chunk", "cap"))
def _attention(
    queries: Array,
    keys: Array,
    values: Array,
    sinks: Array | None,
    window: int | None,
    chunk: int | None,
    cap: float | None,
) -> Array:
    (batch, time, heads, _), length = queries.shape, keys.shape[2]
    positions = jnp.tile(jnp.arange(length, dtype=jnp.int32), (batch, 1))
    visibility = Visibility(positions[:, -time:], min(window or UNLIMITED, UNLIMITED), chunk and min(chunk, UNLIMITED))
    if batch * heads * time * length <= MOST_PLAIN_ELEMENTS:
        return written.plain(queries, keys, values, visibility.sees(positions), cap, sinks, unwatched)
    fresh, past = KVCache(keys[:, :, -time:], values[:, :, -time:]), KVCache(keys, values) if length > time else None
    return tiled_attention.attend(queries, fresh, past, visibility, cap, sinks, unwatched)


def gated_delta_rule(
    queries: Any, keys: Any, values: Any, log_decay: Any, beta: Any, memory: Any = None, *, dtype: Any = np.float64
) -> tuple[Float[Array, "batch time heads value_dim"], Float[Array, "batch heads key_dim value_dim"]]:
    """For each token, S ← exp(log_decay) S, then S ← S + k (beta (v - Sᵀk))ᵀ, and out = Sᵀq. Also gives the last S."""
    queries, keys, values = _by_heads(queries, keys, values, dtype)
    _require(queries.shape == keys.shape, "queries", queries, "keys", keys, "they have one shape")
    log_decay, beta = operand("log_decay", log_decay, dtype), operand("beta", beta, dtype)
    for name, gate in (("log_decay", log_decay), ("beta", beta)):
        _require(gate.shape == keys.shape[:3], name, gate, "keys", keys, "it is [batch, time, heads]")
    shape = (len(keys), *keys.shape[2:], values.shape[-1])
    memory = operand("memory", np.zeros(shape) if memory is None else memory, dtype)
    _require(memory.shape == shape, "memory", memory, "keys", keys, f"it should be {shape}")
    return _delta_rule(delta_rule.DeltaInputs(queries, keys, values, log_decay, beta), memory)


@jax.jit
def _delta_rule(inputs: delta_rule.DeltaInputs, memory: Array) -> tuple[Array, Array]:
    if memory.size * inputs.beta.shape[1] <= MOST_PLAIN_ELEMENTS:
        return delta_rule.by_token(inputs, memory)[:2]
    return delta_rule.by_chunk(inputs, memory)
