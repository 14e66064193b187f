"""MiniMax's indexer: each key head picks the blocks of neighbouring keys that its queries may see.

A block scores the largest q · k among its keys, up to the query's own. The `local` latest blocks are always picked.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxref.kernels.attention import Visibility
from jaxref.kernels.cache import KVCache, by_position
from jaxref.kernels.groups import Groups
from jaxref.kernels.precision import einsum
from jaxref.kernels.ranking import among_best
from jaxref.layers.declaration import Declarations, Feature, Holds, Scope, Vectors, site
from jaxref.layers.indexer import Choice, Indexer
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import Norm
from jaxref.layers.rope import Rope


@dataclass(frozen=True)
class BlockIndexer(Indexer):
    local: int

    @property
    def feature(self) -> Feature:
        return Feature("indexer", self.budget)

    def choose(self, x: Vectors, cache: KVCache | None, rope: Rope, norm: Norm, at: Scope) -> Choice:
        span, angle = at.span, rope.angles(at.span.positions, at.span.context, x.dtype)
        queries, rows = (
            rope.rotate(norm(linear(x, role, at).reshape(*x.shape[:2], -1, self.head_dim), f"{role}_norm", at), angle)
            for role in ("query", "key")
        )
        keys = by_position(cache.index_keys if cache else None, rows := rows.swapaxes(1, 2), span)[:, 0]
        scores = at("scores", einsum("bthd,bkd->bthk", *lax.stop_gradient((queries, keys))))
        sees = Visibility.of(span).sees(jnp.arange(keys.shape[1], dtype=jnp.int32)[None])
        scores = jnp.where(sees[:, :, None], scores, -jnp.inf)
        return Choice(self._in_best_blocks(scores, Groups(span, self.group_size)), scores.max(axis=-1), rows)

    def _in_best_blocks(
        self, scores: Float[Array, "batch time heads keys"], groups: Groups
    ) -> Bool[Array, "batch time heads keys"]:
        size, slots = self.group_size, scores.shape[-1]
        blocks = jnp.arange(-(-slots // size) + 1, dtype=jnp.int32)
        # In a packed row, a sequence's blocks are counted from its own first token.
        shift = -groups.starts % size
        aligned = jnp.pad(scores, [(0, 0)] * 3 + [(0, len(blocks) * size - slots)], constant_values=-jnp.inf)
        if groups.first is not None:
            sources = (jnp.arange(aligned.shape[-1], dtype=jnp.int32) - shift[..., None]) % aligned.shape[-1]
            aligned = jnp.take_along_axis(aligned, sources[:, :, None], axis=-1)
        best = aligned.reshape(*scores.shape[:3], -1, size).max(axis=-1)
        behind = (((groups.span.slots + shift) // size)[..., None] - blocks)[:, :, None]
        best = jnp.where((behind < self.local) & (best > -jnp.inf), jnp.inf, best)
        chosen = among_best(best, min(self.budget // size, len(blocks)))
        # Padding past the cache's end has no block of its own, and must still see some key.
        idle = ~groups.span.valid[..., None, None]
        return jnp.take_along_axis(chosen, groups.of_slots(slots)[:, :, None], axis=-1) | idle

    def declare(self, width: int, norm: Norm) -> Declarations:
        for role, heads in (("query", self.heads), ("key", 1)):
            yield from projection(role, heads * self.head_dim, width, "mixer_in", trained=False, heads=heads)
            yield from norm.declare(f"{role}_norm", self.head_dim, heads=heads)
        yield site("scores", "for each key, before the mask", Holds.INDEX_SCORES, heads=self.heads, keys=None)
