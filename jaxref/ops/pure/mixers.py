"""The attention core and the gated delta rule, as the models compute them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxref.errors import InputError
from jaxref.kernels import delta_rule
from jaxref.kernels.tiled_attention import Visibility, attend
from jaxref.ops.operands import operand
from jaxref.state import KVCache, positive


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
    return _attention(
        queries * float(dim**-0.5 if scale is None else scale), keys, values, sinks, Visibility(window, chunk), softcap
    )


@jax.jit(static_argnames=("visibility", "softcap"))
def _attention(
    queries: Array, keys: Array, values: Array, sinks: Array | None, visibility: Visibility, softcap: float | None
) -> Array:
    (batch, time, heads, dim), (_, length, key_heads, _) = queries.shape, keys.shape
    keys, values, before = keys.swapaxes(1, 2), values.swapaxes(1, 2), length - time
    mixed = attend(
        queries.reshape(batch, time, key_heads, -1, dim),
        KVCache(keys[:, :, before:], values[:, :, before:]),
        KVCache(keys, values) if before else None,
        jnp.full(batch, before, jnp.int32),
        visibility,
        cap=softcap,
        sinks=None if sinks is None else sinks.reshape(key_heads, -1),
    )
    return mixed.reshape(batch, time, heads, -1)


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
    return _by_chunk(delta_rule.DeltaInputs(queries, keys, values, log_decay, beta), memory)


_by_chunk = jax.jit(delta_rule.by_chunk)
