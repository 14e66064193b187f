"""What every kind of attention does with its queries and its cached rows, in whichever form the hooks allow."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxref.kernels import attention, tiled_attention
from jaxref.kernels.attention import Visibility
from jaxref.kernels.cache import KVCache, by_position
from jaxref.layers.declaration import Declarations, Holds, Scope, site


def attend(
    queries: Float[Array, "batch time heads dim"],
    rows: KVCache,
    cache: KVCache | None,
    visibility: Visibility,
    at: Scope,
    *,
    cap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
    value_dim: int | None = None,
) -> Float[Array, "batch time heads value_dim"]:
    """Scaled queries meet the `cache` and this call's `rows`. Without values, a key's first channels are its value."""
    if not at.whole.watched("scores", "pattern"):
        return at(
            "attended", tiled_attention.attend(queries, rows, cache, visibility, cap, sinks, at.by_tile, value_dim)
        )
    keys = by_position(cache.keys if cache else None, rows.keys, at.span)
    values = (
        keys[..., :value_dim]
        if rows.values is None
        else by_position(cache.values if cache else None, rows.values, at.span)
    )
    # Padding can stand past the cache's end, and must still see some key.
    visibility = replace(visibility, positions=jnp.minimum(visibility.positions, keys.shape[2] - 1))
    sees = visibility.sees(jnp.arange(keys.shape[2], dtype=jnp.int32)[None])
    return at("attended", attention.plain(queries, keys, values, sees, cap, sinks, at))


def attending(heads: int, value_dim: int, cap: float | None = None) -> Declarations:
    axes: dict = {"batch": None, "heads": heads, "time": None, "keys": None}
    yield site("scores", "scale q · k after any softcap, before the mask", Holds.SCORES, cap, error=1.0, **axes)
    yield site("pattern", "the softmax. Column j is position j", **axes)
    yield site("attended", "the values, weighted by the pattern", Holds.ATTENDED, error=0.6, heads=heads, dim=value_dim)
