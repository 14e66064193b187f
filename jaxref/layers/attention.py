"""Grouped-query attention: heads = softmax(scale q kᵀ) v, with the features that families add to it.

The softmax itself is `plain`, in jaxref/kernels/attention/formula.py.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxref.kernels.attention import UNLIMITED, Operands, Visibility, as_read, attend
from jaxref.kernels.cache import KVCache
from jaxref.layers.attention_sites import softmax_sites, window_site
from jaxref.layers.declaration import Declarations, Feature, Holds, Layer, Scope, Use, Vectors, prefixed, site, weight
from jaxref.layers.head_gate import HeadGate
from jaxref.layers.indexer import Indexer
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import BLOCKS_NORM, Norm
from jaxref.layers.rope import Rope
from jaxref.layers.temperature import Temperature

ByRole = dict[str, Float[Array, "batch time heads dim"]]


class QKNorm(NamedTuple):
    across_heads: bool  # or each head alone
    gains: Literal["shared", "own"] | None  # whether all heads have the same
    after_rope: bool


QK_NORMS = {
    "head": QKNorm(False, "shared", after_rope=False),
    "each_head": QKNorm(False, "own", after_rope=False),
    "projection": QKNorm(True, "own", after_rope=False),
    "turned_head": QKNorm(False, "shared", after_rope=True),
    "unit": QKNorm(False, None, after_rope=True),
}


@dataclass(frozen=True)
class Attention(Layer):
    heads: int
    key_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    window: int | None = None  # keys that a query sees, its own among them
    chunk: int | None = None  # a query sees only keys of its own chunk
    softcap: float | None = None
    sinks: bool = False
    qk_norm: str | None = None  # one of `QK_NORMS`
    gate: HeadGate | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    temperature: Temperature | None = None
    indexer: Indexer | None = None
    # Query head h reads key head h // (heads / key_heads) if "grouped", and h % key_heads if "tiled".
    head_order: Literal["grouped", "tiled"] = "grouped"
    norm: Norm = BLOCKS_NORM
    key_scale: float = 1.0
    # Without rope, GGUF's converter may still order the rows of q and k as for a rope that pairs neighbours.
    paired_rows: bool = False
    value_dim: int | None = None  # where it is not `head_dim`
    value_scale: float = 1.0
    value_norm: bool = False  # of each head, with no gain
    values_from_keys: bool = False  # one projection makes both
    # A layer that `leaves` its keys and values under a name serves the later ones that `take` it, and make none.
    leaves: str | None = None
    takes: str | None = None
    clip: float | None = None  # queries, keys and values are within plus or minus this, before rope

    keeps = "cache"

    @property
    def shares(self) -> bool:
        return self.leaves is not None

    @property
    def value_size(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def _qk_norm(self) -> QKNorm | None:
        return QK_NORMS[self.qk_norm] if self.qk_norm else None

    def apply(self, x: Vectors, cache: KVCache | None, at: Scope) -> tuple[Vectors, KVCache | None]:
        vectors = self._projected(x, at)
        if self.clip:
            vectors = {role: each.clip(-self.clip, self.clip) for role, each in vectors.items()}
        vectors = self._placed(vectors, at)
        queries = at("query", vectors["query"])
        if self.takes:
            rows, cache = at.shared[self.takes]
        else:
            rows = KVCache(at("key", vectors["key"]).swapaxes(1, 2), at("value", vectors["value"]).swapaxes(1, 2))
        if self.leaves:
            at.shared[self.leaves] = as_read(rows, at), as_read(cache, at)

        visibility = Visibility.of(at.span, at.constant("window", self.window or UNLIMITED), self.chunk)
        visibility = visibility.in_sight(at.span, windowed=self.window is not None)
        if self.indexer and self.rope:
            choice = self.indexer.choose(x, cache, self.rope, self.norm, at.within("index_", "index_"))
            visibility, queries = choice.narrowed(visibility), choice.spoil(queries)
            rows = rows.replace(index_keys=choice.rows)
        sinks = at.weights["sinks"].astype(x.dtype) if self.sinks else None
        heads = attend(Operands(queries * self.scale, *self._grouped(rows, cache), visibility, self.softcap, sinks), at)

        heads = self.gate(heads, x, at) if self.gate else heads
        return linear(at("heads", heads).reshape(*x.shape[:2], -1), "output", at), None if self.takes else rows

    def _projected(self, x: Vectors, at: Scope) -> ByRole:
        """The queries, and any keys and values of its own, each after its norm."""
        queries = self._heads(linear(x, "query", at), "query", at)
        if self.takes:
            return {"query": queries}
        keys = self._heads(plain_keys := linear(x, "key", at), "key", at)
        values = plain_keys if self.values_from_keys else linear(x, "value", at)
        values = values.reshape(*x.shape[:2], -1, self.value_size)
        values = self.norm(values, "value_norm", at) if self.value_norm else values
        return {"query": queries, "key": keys * self.key_scale, "value": values * self.value_scale}

    def _heads(self, y: Vectors, role: str, at: Scope) -> Float[Array, "batch time heads dim"]:
        heads = y.reshape(*y.shape[:2], -1, self.head_dim)
        if not (form := self._qk_norm) or form.after_rope:
            return heads
        return self.norm(y if form.across_heads else heads, f"{role}_norm", at).reshape(heads.shape)

    def _placed(self, vectors: ByRole, at: Scope) -> ByRole:
        """All that tells queries and keys their positions: rope, a norm that follows it, and the temperature."""
        matched, dtype = {role: each for role, each in vectors.items() if role != "value"}, vectors["query"].dtype
        if self.rope:
            angle = at("angle", self.rope.angles(at.span.positions, at.span.context, dtype, at.span.pair_shifts))
            matched = {role: self.rope.rotate(each, angle, at.span.context) for role, each in matched.items()}
        if self._qk_norm and self._qk_norm.after_rope:
            matched = {role: self.norm(each, f"{role}_norm", at) for role, each in matched.items()}
        if self.temperature:
            matched["query"] *= self.temperature.factors(at.span.positions, dtype)[..., None, None]
        return vectors | matched

    def _grouped(self, rows: KVCache, cache: KVCache | None) -> tuple[KVCache, KVCache | None]:
        """Kernels take the grouped order, so in the tiled one each head gets its own copy of its keys and values."""
        copies = 1 if self.head_order == "grouped" else self.heads // self.key_heads
        return jax.tree.map(lambda x: x if copies == 1 else jnp.tile(x, (1, copies, 1, 1)), (rows, cache))

    def declare(self, width: int) -> Declarations:
        heads, key_heads, dim, value_dim = self.heads, self.key_heads, self.head_dim, self.value_size

        def by_head(role: str, count: int, size: int) -> Declarations:
            return projection(role, count * size, width, "mixer_in", bias=self.qkv_bias, heads=count)

        matched = {"query": heads} if self.takes else {"query": heads, "key": key_heads}
        for role, count in matched.items():
            yield from by_head(role, count, dim)
            yield from self._declare_qk_norm(role, count, after_rope=False)
        if not (self.takes or self.values_from_keys):
            yield from by_head("value", key_heads, value_dim)
        if self.value_norm and not self.takes:
            yield from self.norm.declare("value_norm", None, heads=key_heads)
        if self.rope:
            yield self.rope.site()
        for role, count in matched.items():
            yield from self._declare_qk_norm(role, count, after_rope=True)
        queries = site("query", "after its norm and rope, before the scale", Holds.QUERY, heads=heads, dim=dim)
        yield queries.given(scale=self.scale, features=(self.temperature.feature,) if self.temperature else ())
        if not self.takes:
            yield site("key", "after its norm and rope", Holds.CACHED, heads=key_heads, dim=dim).given(call="key")
            values = site("value", "as the cache keeps it", Holds.CACHED, heads=key_heads, dim=value_dim)
            yield values.given(call="value", steps=int(self.value_norm or self.value_scale != 1))
        yield window_site(self.window or UNLIMITED)
        if self.indexer:
            yield from prefixed(self.indexer.declare(width, self.norm), "index_", "index_")
        if self.sinks:
            yield weight("sinks", Use.SINKS, heads=heads)
        yield from softmax_sites(heads, value_dim, self._masks(), self.softcap)
        if self.gate:
            yield from self.gate.declare(width, heads, value_dim)
        yield site("heads", "what the output projection reads", heads=heads, dim=value_dim)
        yield from projection("output", width, heads * value_dim, "mixer_out", bias=self.output_bias)

    def _declare_qk_norm(self, role: str, heads: int, *, after_rope: bool) -> Declarations:
        if (form := self._qk_norm) and form.after_rope == after_rope:
            size = {"shared": self.head_dim, "own": heads * self.head_dim, None: None}[form.gains]
            axes: dict = {} if form.across_heads else {"heads": heads}
            yield from self.norm.declare(f"{role}_norm", size, **axes)

    def _masks(self) -> Iterator[Feature]:
        if self.window:
            yield Feature("window", self.window)
        if self.chunk:
            yield Feature("chunk", self.chunk, "multiples")
        if self.indexer:
            yield self.indexer.feature

    def init_state(self, zeros: Callable[..., Array], width: int, capacity: int) -> KVCache | None:
        if self.takes:
            return None
        keys, values = (zeros(self.key_heads, capacity, dim) for dim in (self.head_dim, self.value_size))
        return KVCache(keys, values, zeros(1, capacity, self.indexer.head_dim) if self.indexer else None)

    def in_common_form(self, role: str, values: np.ndarray) -> np.ndarray:
        rope = Rope(self.head_dim, 0.0, "neighbours") if self.paired_rows else self.rope
        if not rope or role.removesuffix("_bias") not in ("query", "query_norm", "key", "key_norm"):
            return values
        heads = values.reshape(-1, self.head_dim, *values.shape[1:])
        return heads[:, rope.by_halves(self.head_dim)].reshape(values.shape)

    def common_form(self) -> "Attention":
        return replace(self, rope=self.rope and self.rope.common_form(), paired_rows=False)
