"""The sparse indexer: a small attention of its own picks the keys that the large one may see.

A whole group of neighbouring keys scores Σ_heads relu(q · k), k being the normed mean of its index keys, rotated to its
first position. A query sees the best groups, and the keys after the last whole group.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxref.kernels.attention import Visibility
from jaxref.kernels.cache import KVCache, by_position
from jaxref.kernels.groups import Groups
from jaxref.kernels.precision import einsum
from jaxref.kernels.ranking import among_best, nan_if_unranked
from jaxref.layers.declaration import Declarations, Feature, Holds, Scope, Vectors, site
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import Norm
from jaxref.layers.rope import Rope


class Choice(NamedTuple):
    groups: Bool[Array, "batch time *key_heads groups"]  # that each query sees
    scores: Float[Array, "batch time contenders"]
    rows: Float[Array, "batch 1 time dim"]  # that these tokens add to the index cache
    group_size: int = 1

    def spoil(self, queries: Array) -> Array:
        return nan_if_unranked(queries, self.scores)

    def narrowed(self, visibility: Visibility) -> Visibility:
        if self.groups.ndim == 4:
            return visibility.replace(head_keys=self.groups)
        return visibility.replace(groups=self.groups, group_size=self.group_size)


@dataclass(frozen=True)
class Indexer:
    """Picks the `budget` keys that a query may see, in groups of `group_size` neighbours."""

    heads: int
    head_dim: int
    budget: int
    group_size: int

    @property
    def feature(self) -> Feature:
        return choosing(self.budget // self.group_size, self.group_size)

    def choose(self, x: Vectors, cache: KVCache | None, rope: Rope, norm: Norm, at: Scope) -> Choice:
        span, size, groups = at.span, self.group_size, Groups(at.span, self.group_size)
        projected = linear(x, "query_key", at).reshape(*x.shape[:2], -1, self.head_dim)
        queries, rows = norm(projected[:, :, :-1], "query_norm", at), projected[:, None, :, -1]
        queries = rope.rotate(queries, rope.angles(span.positions, span.context, x.dtype))

        keys = by_position(cache.index_keys if cache else None, rows, span)[:, 0]
        ends = groups.ends(slots := keys.shape[1])
        means = groups.members(keys).mean(axis=2)
        keys = norm(means, "key_norm", Scope(at.weights, span))  # these belong to no token, so they have no site
        keys = rope.rotate(keys[:, :, None], rope.angles(*groups.where_they_begin(ends), x.dtype))[:, :, 0]

        scores, last = at("scores", summed_matches(queries, keys)), groups.last[..., None]
        chosen, scores = best_between(scores, groups.first, groups.last, self.budget // size)
        if groups.first is None:
            return Choice(chosen | (jnp.arange(ends.shape[1], dtype=jnp.int32) > last), scores, rows, size)
        return Choice(with_tail_by_key(chosen, groups, slots), scores, rows)  # each sequence's begin at other slots

    def declare(self, width: int, norm: Norm) -> Declarations:
        parts = ("index_query", self.heads * self.head_dim), ("index_key", self.head_dim)
        yield from projection(
            "query_key", (self.heads + 1) * self.head_dim, width, "mixer_in", trained=False, parts=parts
        )
        yield from norm.declare("query_norm", self.head_dim, heads=self.heads)
        yield norm.gain("key_norm", self.head_dim)
        yield site("scores", "for each group of keys", Holds.INDEX_SCORES, groups=None).given(
            group_size=self.group_size
        )


def choosing(count: int, group_size: int = 1) -> Feature:
    """An indexer passes nothing over until there are more whole groups than it picks."""
    return Feature("indexer", (count + 1) * group_size - 1)


def with_tail_by_key(
    chosen: Bool[Array, "batch time groups"], groups: Groups, slots: int
) -> Bool[Array, "batch time slots"]:
    """The keys of the chosen groups, and those after each query's last whole group."""
    own = groups.of_slots(slots)
    return jnp.take_along_axis(chosen, own, axis=-1, mode="clip") | (own > groups.last[..., None])


def summed_matches(
    queries: Float[Array, "batch time heads dim"],
    keys: Float[Array, "batch keys dim"],
    weights: Float[Array, "batch time heads"] | None = None,
) -> Float[Array, "batch time keys"]:
    """Σ_heads weight relu(q · k), a head at a time. A choice has no derivative, so none goes through."""
    queries, keys, weights = lax.stop_gradient((queries, keys, weights))

    def add_head(scores: Array, head: tuple[Array, Array | None]) -> tuple[Array, None]:
        matches = jax.nn.relu(einsum("btd,bkd->btk", head[0], keys))
        return scores + (matches if head[1] is None else matches * head[1][..., None]), None

    heads = jax.tree.map(lambda array: jnp.moveaxis(array, 2, 0), (queries, weights))
    return lax.scan(add_head, jnp.zeros((*queries.shape[:2], keys.shape[1]), keys.dtype), heads)[0]


def best_between(
    scores: Float[Array, "batch time keys"], first: Array | None, last: Int[Array, "batch time"], count: int
) -> tuple[Bool[Array, "batch time keys"], Array]:
    """The best keys from each query's `first` to its `last`, and the scores that competed. Others fill a short one."""
    keys = jnp.arange(scores.shape[-1], dtype=jnp.int32)
    scores = jnp.where((keys <= last[..., None]) & (first is None or keys >= first[..., None]), scores, -jnp.inf)
    return among_best(scores, min(count, scores.shape[-1])), scores
