"""Multi-head latent attention. All heads share one cached row: a latent c, and one rotated key.

A head's key is K c and its value V c. Since q · K c = Kᵀq · c, neither is ever formed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxref.kernels.attention import Operands, Visibility, attend
from jaxref.kernels.cache import KVCache
from jaxref.kernels.product import product_by_head
from jaxref.layers.attention_sites import softmax_sites
from jaxref.layers.declaration import Declarations, Holds, Layer, Scope, Use, Vectors, prefixed, site, weight
from jaxref.layers.head_gate import HeadGate
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import Norm
from jaxref.layers.rope import Rope
from jaxref.layers.temperature import Temperature
from jaxref.layers.token_indexer import TokenIndexer

CHOSEN = "chosen keys"


@dataclass(frozen=True)
class LatentAttention(Layer):
    heads: int
    query_rank: int | None
    latent_rank: int
    plain_dim: int  # the channels of a query or key that rope leaves alone
    value_dim: int
    scale: float
    rope: Rope | None
    norm: Norm
    bias: bool = False
    unturned_dim: int = 0  # without rope, the channels of the key that all heads share
    indexer: TokenIndexer | None = None
    # Whether it leaves its indexer's choice of keys for later layers, or takes the last one that was left.
    choice: Literal["leaves", "takes"] | None = None
    temperature: Temperature | None = None
    sinks: bool = False
    gate: HeadGate | None = None

    keeps = "cache"

    @property
    def shares(self) -> bool:
        return self.choice == "leaves"

    @property
    def shared_dim(self) -> int:
        return self.rope.dims if self.rope else self.unturned_dim

    @property
    def key_width(self) -> int:
        return self.latent_rank + self.shared_dim

    def apply(self, x: Vectors, cache: KVCache | None, at: Scope) -> tuple[Vectors, KVCache]:
        def rotated(part: Array) -> Array:
            return part if self.rope is None or angle is None else self.rope.rotate(part, angle)

        angle = at("angle", self.rope.angles(at.span.positions, at.span.context, x.dtype)) if self.rope else None
        source = self.norm(linear(x, "query_down", at), "query_latent_norm", at) if self.query_rank else x
        by_head = linear(source, "query", at).reshape(*x.shape[:2], self.heads, -1)
        plain, turning = jnp.split(by_head, [self.plain_dim], axis=-1)
        absorbed = linear(plain, "key_up", at, product_by_head)
        queries = jnp.concatenate([absorbed, rotated(turning)], axis=-1)
        if self.temperature:
            queries *= self.temperature.factors(at.span.positions, x.dtype)[..., None, None]
        queries = at("query", queries)

        latent, turning = jnp.split(linear(x, "latent", at), [self.latent_rank], axis=-1)
        latent, turning = self.norm(latent, "latent_norm", at)[:, :, None], rotated(turning[:, :, None])
        rows = KVCache(at("key", jnp.concatenate([latent, turning], axis=-1)).swapaxes(1, 2))

        chosen = at.shared[CHOSEN] if self.choice == "takes" else None
        if self.indexer:
            choice = self.indexer.choose(x, source, cache, angle, at.within("index_", "index_"))
            chosen, queries, rows = choice.groups, choice.spoil(queries), rows.replace(index_keys=choice.rows)
        if self.choice == "leaves":
            at.shared[CHOSEN] = chosen

        visibility = Visibility.of(at.span).among(chosen)
        sinks = at.weights["sinks"].astype(x.dtype) if self.sinks else None
        latents = attend(Operands(queries * self.scale, rows, cache, visibility, None, sinks, self.latent_rank), at)
        heads = linear(latents, "value_up", at, product_by_head)
        heads = at("heads", self.gate(heads, x, at) if self.gate else heads)
        return linear(heads.reshape(*x.shape[:2], -1), "output", at), rows

    def declare(self, width: int) -> Declarations:
        heads, rank, dim = self.heads, self.latent_rank, self.key_width
        if self.rope:
            yield self.rope.site()
        if self.query_rank:
            yield from projection("query_down", self.query_rank, width, "mixer_in", bias=self.bias)
            yield from self.norm.declare("query_latent_norm", self.query_rank)
        source = (self.query_rank, "query_latent") if self.query_rank else (width, "mixer_in")
        parts = (("query", self.plain_dim), ("rotated_query", self.shared_dim)) if self.shared_dim else ()
        yield from projection("query", heads * (self.plain_dim + self.shared_dim), *source, heads=heads, parts=parts)
        yield from projection("key_up", rank, self.plain_dim, stack=heads)
        meaning = "Kᵀq, then the rotated part, before the scale"
        features = (self.temperature.feature,) if self.temperature else ()
        yield site("query", meaning, Holds.QUERY, heads=heads, dim=dim).given(features=features)
        parts = (("latent", rank), ("rotated_key", self.shared_dim)) if self.shared_dim else ()
        yield from projection("latent", dim, width, "mixer_in", bias=self.bias, parts=parts)
        yield from self.norm.declare("latent_norm", rank)
        meaning = "the normed latent, then the rotated key"
        yield site("key", meaning, Holds.CACHED, heads=1, dim=dim).given(call="key")
        if self.indexer:
            yield from prefixed(self.indexer.declare(width, source[0]), "index_", "index_")
        if self.sinks:
            yield weight("sinks", Use.SINKS, heads=heads)
        yield from softmax_sites(heads, rank, [self.indexer.feature] if self.indexer else [])
        yield from projection("value_up", self.value_dim, rank, stack=heads)
        if self.gate:
            yield from self.gate.declare(width, heads, self.value_dim)
        yield site("heads", "what the output projection reads", heads=heads, dim=self.value_dim)
        yield from projection("output", width, heads * self.value_dim, "mixer_out", bias=self.bias)

    def init_state(self, zeros: Callable[..., Array], width: int, capacity: int) -> KVCache:
        index_keys = zeros(1, capacity, self.indexer.row_width) if self.indexer else None
        return KVCache(zeros(1, capacity, self.key_width), index_keys=index_keys)
