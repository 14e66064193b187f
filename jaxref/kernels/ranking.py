"""The choice of the best few, as routers and indexers make it."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxref.kernels.precision import largest


def best(merits: Float[Array, "*shape contenders"], count: int) -> Int[Array, "*shape count"]:
    """The indices of the largest, in order. Equals rank by lower index, and NaN last."""
    return lax.top_k(jnp.where(jnp.isnan(merits), -largest(merits.dtype), merits), count)[1]


def among_best(merits: Float[Array, "*shape contenders"], count: int) -> Bool[Array, "*shape contenders"]:
    return jnp.put_along_axis(jnp.zeros(merits.shape, bool), best(merits, count), True, axis=-1, inplace=False)


def nan_if_unranked(values: Array, merits: Float[Array, "*shape contenders"]) -> Array:
    """`values`, but NaN for a token with NaN among its merits: that contender would drop out unseen."""
    spoilt = jnp.isnan(merits).any(axis=-1)
    return jnp.where(spoilt.reshape(spoilt.shape + (1,) * (values.ndim - spoilt.ndim)), jnp.nan, values)
