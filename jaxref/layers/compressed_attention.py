"""Attention over a short window, and over one compressed key for each earlier group of tokens.

All heads share one key, which is its own value. One softmax spans the window, the compressed keys and a sink. The
values carry their rotation, so each head's output is turned back by its query's angle. Each group of heads then goes
through a matrix of its own, and all of them through the output projection.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jax import Array

from jaxref.kernels.attention import Operands, Visibility, attend
from jaxref.kernels.cache import CompressedCache
from jaxref.kernels.groups import Groups
from jaxref.kernels.product import product_by_head
from jaxref.kernels.ranking import nan_if_unranked
from jaxref.layers.attention_sites import softmax_sites, window_site
from jaxref.layers.compressor import Compressor, Tail
from jaxref.layers.declaration import Declarations, Feature, Holds, Layer, Scope, Use, Vectors, prefixed, site, weight
from jaxref.layers.indexer import best_between, choosing
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import BLOCKS_NORM, Norm
from jaxref.layers.rope import Rope
from jaxref.layers.token_indexer import IndexQueries

Kept = tuple[CompressedCache | None, dict[str, Tail]]  # each compressor has a tail


@dataclass(frozen=True)
class CompressedAttention(Layer):
    heads: int
    head_dim: int
    query_rank: int
    scale: float
    rope: Rope
    window: int
    output_groups: int
    output_rank: int
    compressor: Compressor | None = None  # without one, there is only the window
    indexer: IndexQueries | None = None  # it picks among the compressed keys, by keys that are compressed alike
    norm: Norm = BLOCKS_NORM

    keeps = ("cache", "tails")

    @property
    def index_compressor(self) -> Compressor | None:
        return (
            Compressor(self.compressor.size, self.indexer.head_dim, True) if self.compressor and self.indexer else None
        )

    def apply(self, x: Vectors, state: Kept, at: Scope) -> tuple[Vectors, Kept]:
        (cache, tails), span, rope, norm = state, at.span, self.rope, self.norm
        angle = at("angle", rope.angles(span.positions, span.context, x.dtype))
        latent = norm(linear(x, "query_down", at), "query_latent_norm", at)
        queries = norm(linear(latent, "query", at).reshape(*x.shape[:2], self.heads, -1), "query_norm", at)
        queries = at("query", rope.rotate(queries, angle))
        keys = at("key", rope.rotate(norm(linear(x, "key", at), "key_norm", at)[:, :, None], angle))
        rows, compressed = CompressedCache(keys.swapaxes(1, 2)), None
        visibility = Visibility.of(span, at.constant("window", self.window))

        if compressor := self.compressor:
            keys, tail = compressor.apply(x, tails["keys"], rope, norm, at.within("compress_", "compress_"))
            keys = at("compressed_key", keys).swapaxes(1, 2)
            rows, tails = rows.replace(compressed=keys), tails | {"keys": tail}
            grouping, chosen = Groups(span, compressor.size), None
            compressed = grouping.last_rows(cache.compressed if cache else None, keys)
            if self.indexer and (compressor := self.index_compressor):
                keys, tail = compressor.apply(x, tails["index_keys"], rope, norm, at.within("index_key_", "index_key_"))
                keys = keys.swapaxes(1, 2)
                rows, tails = rows.replace(index_keys=keys), tails | {"index_keys": tail}
                keys = grouping.last_rows(cache.index_keys if cache else None, keys)
                scores = self.indexer.scores(x, latent, keys[:, 0], angle, at.within("index_", "index_"))
                chosen, scores = best_between(scores, grouping.first, grouping.last, self.indexer.budget)
                queries = nan_if_unranked(queries, scores)
            visibility = visibility.replace(compressed=Visibility(grouping.last, groups=chosen, starts=grouping.first))

        sinks, dim = at.weights["sinks"].astype(x.dtype), self.head_dim
        heads = attend(Operands(queries * self.scale, rows, cache, visibility, None, sinks, dim, compressed), at)
        groups = at("heads", rope.rotate(heads, -angle)).reshape(*x.shape[:2], self.output_groups, -1)
        narrowed = linear(groups, "output_down", at, product_by_head).reshape(*x.shape[:2], -1)
        return linear(narrowed, "output", at), (rows, tails)

    def declare(self, width: int) -> Declarations:
        heads, dim, groups = self.heads, self.head_dim, self.output_groups
        yield self.rope.site()
        yield from projection("query_down", self.query_rank, width, "mixer_in")
        yield from self.norm.declare("query_latent_norm", self.query_rank)
        yield from projection("query", heads * dim, self.query_rank, "query_latent", heads=heads)
        yield from self.norm.declare("query_norm", None, heads=heads)
        yield site("query", "after its norm and rope, before the scale", Holds.QUERY, heads=heads, dim=dim)
        yield from projection("key", dim, width, "mixer_in")
        yield from self.norm.declare("key_norm", dim)
        meaning = "after its norm and rope. It is the value too"
        yield site("key", meaning, Holds.CACHED, heads=1, dim=dim).given(call="key")
        yield window_site(self.window)
        if self.compressor:
            yield from prefixed(self.compressor.declare(width, self.norm), "compress_", "compress_")
            meaning = "of the group that this token completes, or 0"
            yield site("compressed_key", meaning, Holds.CACHED, heads=1, dim=dim).given(call="value", steps=4)
        if self.indexer and (compressor := self.index_compressor):
            yield from prefixed(compressor.declare(width, self.norm, trained=False), "index_key_", "index_key_")
            yield from prefixed(
                self.indexer.declare_scores(width, self.query_rank, compressor.size), "index_", "index_"
            )
        yield weight("sinks", Use.SINKS, heads=heads)
        yield from softmax_sites(
            heads, dim, self._masks(), group_size=self.compressor.size if self.compressor else None
        )
        yield site("heads", "what the output projections read, turned back", heads=heads, dim=dim).given(steps=2)
        yield from projection("output_down", self.output_rank, heads * dim // groups, stack=groups)
        yield from projection("output", width, groups * self.output_rank, "mixer_out")

    def _masks(self) -> Iterator[Feature]:
        yield Feature("window", self.window)
        if self.compressor:
            yield Feature("compression", self.compressor.size - 1)
        if self.compressor and self.indexer:
            yield choosing(self.indexer.budget, self.compressor.size)

    def init_state(self, zeros: Callable[..., Array], width: int, capacity: int) -> Kept:
        compressors = {"keys": self.compressor, "index_keys": self.index_compressor}
        compressed, index_keys = (zeros(1, capacity, each.dim) if each else None for each in compressors.values())
        cache = CompressedCache(zeros(1, capacity, self.head_dim), index_keys=index_keys, compressed=compressed)
        return cache, {name: each.init_tail(zeros) for name, each in compressors.items() if each}
