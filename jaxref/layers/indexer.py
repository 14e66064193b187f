"""The sparse indexer: a small attention of its own picks the keys that the large one may see."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxref.hooks.arithmetic import Operand
from jaxref.kernels.tiled_attention import Selection
from jaxref.kernels.tiles import round_up
from jaxref.layers.linear import linear
from jaxref.layers.norm import rms_norm
from jaxref.layers.rope import angles, rotate
from jaxref.precision import einsum
from jaxref.spec import Attention, Norm
from jaxref.state import KVCache, Span, append_rows
from jaxref.weights.matrix import Weights


def index_keys(
    spec: Attention, norm: Norm, weights: Weights, cache: KVCache | None, x: Operand, span: Span
) -> tuple[Selection, Float[Array, "batch 1 time dim"], Array]:
    """Returns the choice of keys, the rows that these tokens add to the index cache, and whose choice NaN has spoilt.

    A whole group of neighbouring keys scores Σ_heads relu(q · k), k being the normed mean of its index keys, rotated to
    its first position. A query sees the best groups, and the keys after the last whole group.
    """
    indexer, rope = spec.indexer, spec.rope
    assert indexer and rope
    batch, time = span.tokens.shape
    size, dtype = indexer.group_size, x.exact.dtype

    projected = linear(x, weights["index_query_key"]).reshape(batch, time, -1, indexer.head_dim)
    queries = rms_norm(norm, projected[:, :, :-1], weights["index_query_norm"])
    queries = rotate(rope, queries, angles(rope, span.positions, dtype))
    fresh = projected[:, None, :, -1]

    rows = (fresh if cache is None or cache.index_keys is None else append_rows(cache.index_keys, fresh, span))[:, 0]
    rows = jnp.pad(rows, [(0, 0), (0, round_up(rows.shape[1], size) - rows.shape[1]), (0, 0)])
    keys = rms_norm(norm, rows.reshape(batch, -1, size, indexer.head_dim).mean(axis=2), weights["index_key_norm"])
    groups = jnp.arange(keys.shape[1], dtype=jnp.int32)
    keys = rotate(rope, keys[:, :, None], angles(rope, groups * size, dtype))[:, :, 0]
    queries, keys = lax.stop_gradient((queries, keys))

    def select(index: Array, positions: Array) -> Callable[[Array], Array]:
        whole = groups < (positions[..., None] + 1) // size
        scores = jax.nn.relu(einsum("bqhd,bgd->bqhg", queries[:, index], keys)).sum(axis=2)
        scores = x.engine.tap("index_scores", scores)
        _, best = lax.top_k(jnp.where(whole, scores, -jnp.inf), min(indexer.budget // size, len(groups)))
        seen = jnp.put_along_axis(~whole, best, True, axis=-1, inplace=False)
        return lambda at: jnp.take_along_axis(seen, at[:, None] // size, axis=-1, mode="clip")

    whole = groups < (span.positions[..., None] + 1) // size
    spoilt = whole & (jnp.isnan(keys).any(axis=-1)[:, None] | jnp.isnan(queries).any(axis=(2, 3))[..., None])
    return select, fresh, spoilt.any(axis=-1)
