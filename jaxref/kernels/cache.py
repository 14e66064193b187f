"""What attention keeps of earlier tokens."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float

from jaxref.kernels.span import Span


class KVCache(struct.PyTreeNode):
    """One row a position. Rows at or past a sequence's position mean nothing, and are never read."""

    keys: Float[Array, "batch key_heads capacity key_dim"]
    values: Float[Array, "batch key_heads capacity value_dim"] | None = None  # latent attention has keys only
    index_keys: Float[Array, "batch 1 capacity index_dim"] | None = None


class CompressedCache(KVCache):
    """The compressed key of a group of tokens, and its index key, are in the row of the group's last token."""

    compressed: Float[Array, "batch 1 capacity key_dim"] | None = None


def append_rows(stored: Array, rows: Array, span: Span) -> Array:
    """Writes [*layers, batch, heads, time, dim] into a cache. Padding, and rows past the capacity, are dropped."""
    if stored.ndim > 4:
        return jax.vmap(append_rows, (0, 0, None))(stored, rows, span)
    slots = jnp.where(span.valid, span.slots, stored.shape[2])
    # Heads are indexed too: given a slice between two indices, XLA transposes the whole cache, and back.
    sequences, heads = (jnp.arange(size, dtype=jnp.int32) for size in stored.shape[:2])
    return stored.at[sequences[:, None, None], heads[:, None], slots[:, None]].set(rows, mode="drop")


def by_position(stored: Array | None, rows: Array, span: Span) -> Array:
    """The stored rows and then this call's, so that row j is position j. Those that no token has written are 0."""
    if stored is None:
        return rows
    written = jnp.arange(stored.shape[2], dtype=jnp.int32) < span.start[:, None]
    return append_rows(jnp.where(written[:, None, :, None], stored, 0), rows, span)
