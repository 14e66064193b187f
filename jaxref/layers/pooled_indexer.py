"""DeepSeek's indexer over groups of neighbouring tokens, as GLM has it.

Channel by channel, a whole group's key is Σ softmax(gate + offset) key over its tokens. A query sees the best groups,
and the keys after the last whole group.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxref.kernels.cache import KVCache, by_position
from jaxref.kernels.groups import Groups
from jaxref.layers.declaration import Declarations, Feature, Scope, Vectors, weight
from jaxref.layers.indexer import Choice, best_between, choosing, with_tail_by_key
from jaxref.layers.linear import linear, projection
from jaxref.layers.token_indexer import TokenIndexer


@dataclass(frozen=True)
class PooledIndexer(TokenIndexer):
    group_size: int

    @property
    def row_width(self) -> int:
        """A key, and then its gate."""
        return 2 * self.head_dim

    @property
    def feature(self) -> Feature:
        return choosing(self.budget // self.group_size, self.group_size)

    def choose(self, x: Vectors, latent: Vectors, cache: KVCache | None, angle: Array | None, at: Scope) -> Choice:
        groups = Groups(at.span, self.group_size)
        rows = jnp.concatenate([self.norm(linear(x, "key", at), "key_norm", at), linear(x, "gate", at)], -1)[:, None]
        held = by_position(cache.index_keys if cache else None, rows, at.span)[:, 0]
        keys, gates = jnp.split(groups.members(held), 2, axis=-1)
        pooled = (jax.nn.softmax(gates + at.weights["offsets"].astype(x.dtype), axis=2) * keys).sum(axis=2)
        scores = self.scores(x, latent, pooled, angle, at)
        chosen, scores = best_between(scores, groups.first, groups.last, self.budget // self.group_size)
        return Choice(with_tail_by_key(chosen, groups, held.shape[1]), scores, rows)

    def declare(self, width: int, query_rank: int) -> Declarations:
        yield from self.declare_keys(width)
        yield from projection("gate", self.head_dim, width, "mixer_in", trained=False)
        yield weight("offsets", members=self.group_size, channels=self.head_dim)
        yield from self.declare_scores(width, query_rank, self.group_size)
