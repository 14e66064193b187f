"""Attention as it is written: softmax(q kᵀ) v, over the keys that each query sees."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxref.kernels.attention.operands import Heads, Operands, Visibility
from jaxref.kernels.precision import einsum, largest
from jaxref.kernels.watcher import Watcher


def plain(
    queries: Float[Array, "batch time heads dim"],
    keys: Float[Array, "batch key_heads keys dim"],
    values: Float[Array, "batch key_heads keys value_dim"],
    sees: Bool[Array, "batch *key_heads time keys"],
    cap: float | None,
    sinks: Float[Array, " heads"] | None,
    at: Callable[..., Array],
) -> Heads:
    """The queries are scaled already. Neighbouring heads share a key head. A sink is one more score, with no value."""
    keys, values = (x.repeat(queries.shape[2] // x.shape[1], axis=1) for x in (keys, values))
    products = einsum("bthd,bhkd->bhtk", queries, keys)
    sees = sees[:, None] if sees.ndim == 3 else sees.repeat(queries.shape[2] // sees.shape[1], axis=1)
    scores = jnp.where(sees, at("scores", softcap(products, cap), uncapped=products), -jnp.inf)
    if sinks is not None:
        sinks = jnp.minimum(sinks, largest(sinks.dtype))[:, None, None]
        scores = jnp.concatenate([scores, jnp.broadcast_to(sinks, (*scores.shape[:-1], 1))], axis=-1)
    pattern = at("pattern", jax.nn.softmax(scores)[..., : keys.shape[2]])
    return einsum("bhtk,bhkd->bthd", pattern, values)


def softcap(x: Array, cap: float | Array | None) -> Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def as_written(given: Operands, at: Watcher, edit_mask: Callable[[Array], Array] = lambda sees: sees) -> Heads:
    """`plain`, over the cached rows and this call's."""
    keys, values, visibility = given.by_position(at.span)
    sees = edit_mask(_sees(visibility, keys))
    if visibility.head_keys is not None:
        sees = visibility.by_head(sees, jnp.arange(keys.shape[2], dtype=jnp.int32)[None])
    if given.compressed is None or visibility.compressed is None:
        return plain(given.queries, keys, values, sees, given.softcap, given.sinks, at)
    sees, parts = (
        jnp.dstack([sees, _sees(visibility.compressed, given.compressed)]),
        functools.partial(_apart, at, keys),
    )
    keys, values = (jnp.concatenate([each, given.compressed], axis=2) for each in (keys, values))
    return plain(given.queries, keys, values, sees, given.softcap, given.sinks, parts)


def _sees(visibility: Visibility, keys: Array) -> Array:
    return visibility.sees(jnp.arange(keys.shape[2], dtype=jnp.int32)[None])


def _apart(at: Watcher, keys: Array, name: str, value: Array, **context: Array) -> Array:
    """The columns of the `keys` are one site, and those of the compressed keys after them another."""
    parts = (name, slice(keys.shape[2])), (f"compressed_{name}", slice(keys.shape[2], None))
    shown = [
        at(own, value[..., part], **{key: each[..., part] for key, each in context.items()}) for own, part in parts
    ]
    return jnp.concatenate(shown, axis=-1)
