"""DeepSeek's indexer: a small attention of its own picks the tokens that latent attention may see.

A key scores Σ_heads weight relu(q · k) / √(heads dim). A query sees the `budget` best of the keys up to its own.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxref.kernels.cache import KVCache, by_position
from jaxref.layers.declaration import Declarations, Feature, Holds, Scope, Vectors, site
from jaxref.layers.indexer import Choice, best_between, choosing, summed_matches
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import Norm
from jaxref.layers.rope import Rope


@dataclass(frozen=True)
class IndexQueries:
    """The queries' side of an indexer. They are made from the latent of attention's own queries."""

    heads: int
    head_dim: int
    budget: int
    rope: Rope | None

    def turned(self, heads: Array, angle: Array | None) -> Array:
        return heads if self.rope is None or angle is None else self.rope.rotate(heads, angle)

    def scores(
        self, x: Vectors, latent: Vectors, keys: Float[Array, "batch keys dim"], angle: Array | None, at: Scope
    ) -> Float[Array, "batch time keys"]:
        queries = self.turned(linear(latent, "query", at).reshape(*x.shape[:2], self.heads, -1), angle)
        weights = linear(x, "head_weights", at) * (self.heads * self.head_dim) ** -0.5
        return at("scores", summed_matches(queries, keys, weights))

    def declare_scores(self, width: int, query_rank: int, group_size: int) -> Declarations:
        yield from projection("query", self.heads * self.head_dim, query_rank, "query_latent", trained=False)
        yield from projection("head_weights", self.heads, width, "mixer_in", trained=False)
        axis: dict = {"keys" if group_size == 1 else "groups": None}
        yield site("scores", "for each key that it may pick", Holds.INDEX_SCORES, **axis).given(group_size=group_size)


@dataclass(frozen=True)
class TokenIndexer(IndexQueries):
    norm: Norm

    @property
    def row_width(self) -> int:
        """Of what a token adds to the index cache."""
        return self.head_dim

    @property
    def feature(self) -> Feature:
        return choosing(self.budget)

    def choose(self, x: Vectors, latent: Vectors, cache: KVCache | None, angle: Array | None, at: Scope) -> Choice:
        keys = self.norm(linear(x, "key", at), "key_norm", at)
        rows = self.turned(keys[:, :, None], angle).swapaxes(1, 2)
        scores = self.scores(
            x, latent, by_position(cache.index_keys if cache else None, rows, at.span)[:, 0], angle, at
        )
        if at.span.visible is not None:
            scores = jnp.where(at.span.visible, scores, -jnp.inf)
        return Choice(*best_between(scores, at.span.segment_starts, at.span.slots, self.budget), rows)

    def declare(self, width: int, query_rank: int) -> Declarations:
        yield from self.declare_keys(width)
        yield from self.declare_scores(width, query_rank, 1)

    def declare_keys(self, width: int) -> Declarations:
        yield from projection("key", self.head_dim, width, "mixer_in", trained=False)
        yield from self.norm.declare("key_norm", self.head_dim)
