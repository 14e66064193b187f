"""What attention is given: queries, the rows that they meet, and which of those each sees."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxref.kernels.cache import KVCache, by_position
from jaxref.kernels.span import Span

UNLIMITED = 1 << 30  # a window, or a position, that no run reaches
Heads = Float[Array, "batch time heads value_dim"]


class Visibility(struct.PyTreeNode):
    """Which keys each query sees: none after its own but those `ahead`. Its `positions` count the cache's rows."""

    positions: Int[Array, "batch time"]
    window: int = struct.field(pytree_node=False, default=UNLIMITED)  # keys that a query sees, its own among them
    chunk: int | None = struct.field(pytree_node=False, default=None)  # it sees only keys of its own chunk
    groups: Bool[Array, "batch time groups"] | None = None  # and only those of these groups of neighbours
    group_size: int = struct.field(pytree_node=False, default=1)
    windows: Int[Array, "batch time"] | None = None  # one for each query, in place of `window`
    compressed: "Visibility | None" = None  # which compressed keys it sees besides. Their positions count groups
    starts: Int[Array, "batch time"] | None = None  # before which each query sees nothing
    ahead: Int[Array, "batch time"] | None = None  # how many later keys of this call it sees, as in an image
    head_keys: Bool[Array, "batch time key_heads keys"] | None = None  # each key head sees only these

    @classmethod
    def of(cls, span: Span, window: int | Array = UNLIMITED, chunk: int | None = None) -> "Visibility":
        if chunk and not (span.position_ids is None and span.origin is None):
            # Chunks are counted by position, and keys by slot.
            starts = (span.slots - span.positions % chunk).clip(span.segment_starts)
            return cls(span.slots, starts=starts).with_window(window)
        return cls(span.slots, chunk=chunk, groups=span.visible, starts=span.segment_starts).with_window(window)

    def in_sight(self, span: Span, *, windowed: bool) -> "Visibility":
        """With whatever images change, for a layer that has a window or has none."""
        if (sight := span.sight) is None:
            return self
        if not windowed:
            return self.replace(ahead=sight.ahead)
        starts = self.starts if sight.window_behind is None else span.slots - sight.window_behind
        return self.replace(ahead=sight.window_ahead, starts=starts)

    def with_window(self, window: int | Array) -> "Visibility":
        return self.replace(window=window) if isinstance(window, int) else self.replace(windows=window)

    def among(self, keys: Bool[Array, "batch time keys"] | None) -> "Visibility":
        return self if keys is None else self.replace(groups=keys if self.groups is None else keys & self.groups)

    @property
    def earliest(self) -> Int[Array, "batch time"]:
        window, chunk = self.window if self.windows is None else self.windows, self.chunk or UNLIMITED
        earliest = jnp.maximum(self.positions - window + 1, self.positions - self.positions % chunk)
        return earliest if self.starts is None else jnp.maximum(earliest, self.starts)

    @property
    def latest(self) -> Int[Array, "batch time"]:
        return self.positions if self.ahead is None else self.positions + self.ahead

    @property
    def reach(self) -> int:
        """How far back any query can see, as far as that is known before the run."""
        return min(self.window, self.chunk or UNLIMITED) - 1

    def sees(self, keys: Int[Array, "batch keys"]) -> Bool[Array, "batch time keys"]:
        sees = (keys[:, None] <= self.latest[..., None]) & (keys[:, None] >= self.earliest[..., None])
        if self.groups is None:
            return sees
        return sees & jnp.take_along_axis(self.groups, keys[:, None] // self.group_size, axis=-1, mode="clip")

    def by_head(
        self, sees: Bool[Array, "batch time keys"], keys: Int[Array, "batch keys"]
    ) -> Bool[Array, "batch key_heads_or_1 time keys"]:
        if self.head_keys is None:
            return sees[:, None]
        return sees[:, None] & jnp.take_along_axis(self.head_keys, keys[:, None, None], -1, mode="clip").swapaxes(1, 2)

    def of_queries(self, index: Any) -> "Visibility":
        return jax.tree.map(lambda array: array[:, index], self)


class Operands(struct.PyTreeNode):
    """Scaled queries meet the `cache` and this call's `rows`. Neighbouring heads share a key head."""

    queries: Float[Array, "batch time heads dim"]
    rows: KVCache
    cache: KVCache | None
    visibility: Visibility
    softcap: float | None = struct.field(pytree_node=False, default=None)
    sinks: Float[Array, " heads"] | None = None  # each is one more score, with no value
    value_dim: int | None = struct.field(pytree_node=False, default=None)  # where a key's first channels are its value
    compressed: Float[Array, "batch 1 groups dim"] | None = None  # further keys, which are their own values

    def by_position(self, span: Span) -> tuple[Array, Array, Visibility]:
        """All the keys and all the values, of which row j is slot j."""
        rows, cache, visibility = self.rows, self.cache, self.visibility
        keys = by_position(cache.keys if cache else None, rows.keys, span)
        if rows.values is None:
            values = keys[..., : self.value_dim]
        else:
            values = by_position(cache.values if cache else None, rows.values, span)
        # Padding can stand past the cache's end, and must still see some key.
        return keys, values, replace(visibility, positions=jnp.minimum(visibility.positions, keys.shape[2] - 1))
