"""Groups of neighbouring tokens, which are counted from the first token of their own sequence.

A group's number is the slot of its last token, divided by its size. Whole groups never overlap, so no two have the same
number, and those of one sequence have consecutive numbers, wherever in a packed row it begins.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxref.errors import UnsupportedError
from jaxref.kernels.span import Span


class Groups(NamedTuple):
    span: Span
    size: int

    @property
    def starts(self) -> Int[Array, "batch time"]:
        """The slot at which each token's sequence began."""
        if self.span.segment_starts is None and self.span.position_ids is not None:
            raise UnsupportedError("a layer that groups its keys by slot takes no positions but consecutive ones")
        return jnp.zeros_like(self.span.slots) if self.span.segment_starts is None else self.span.segment_starts

    @property
    def places(self) -> Int[Array, "batch time"]:
        """Each token's place in its group."""
        return (self.span.slots - self.starts) % self.size

    @property
    def first(self) -> Int[Array, "batch time"] | None:
        """In a packed row, the first group of each token's sequence."""
        return None if self.span.segment_starts is None else -(-self.starts // self.size)

    @property
    def last(self) -> Int[Array, "batch time"]:
        """The last group that is whole once each token is read. Before there is one, it is the first less 1."""
        return (self.span.slots - (self.places + 1) % self.size) // self.size

    def of_slots(self, slots: int) -> Int[Array, "batch time slots"]:
        """The group of each slot, if it belongs to the token's sequence."""
        return (jnp.arange(slots, dtype=jnp.int32) + (-self.starts % self.size)[..., None]) // self.size

    def ends(self, slots: int) -> Int[Array, "batch groups"]:
        """The last slot of each group, for the sequences that this call reads."""
        count, span = -(-slots // self.size), self.span
        ends = self.size * jnp.arange(count, dtype=jnp.int32) + (self.starts[:, :1] - 1) % self.size
        if span.segment_starts is None:
            return ends
        completed = jnp.where(self.completes, span.slots // self.size, count)
        return ends.at[jnp.arange(len(ends), dtype=jnp.int32)[:, None], completed].set(span.slots, mode="drop")

    def members(self, rows: Float[Array, "batch slots dim"]) -> Float[Array, "batch groups size dim"]:
        """The rows of each group. Those past the last slot are 0."""
        ends = self.ends(rows.shape[1])
        slots = (ends[..., None] + jnp.arange(1 - self.size, 1, dtype=jnp.int32)).clip(0).reshape(len(rows), -1, 1)
        return jnp.take_along_axis(rows, slots, 1, mode="fill", fill_value=0).reshape(*ends.shape, self.size, -1)

    @property
    def completes(self) -> Bool[Array, "batch time"]:
        return self.places == self.size - 1

    def where_they_begin(self, ends: Int[Array, "batch groups"]) -> tuple[Int[Array, "batch groups"], Array]:
        """For rope: the position of the first token of the groups that end at these slots, and their context."""
        span = self.span
        nearest = (ends - span.start[:, None]).clip(0, span.tokens.shape[1] - 1)  # a token of the same sequence
        positions = ends - self.size + 1 + jnp.take_along_axis(span.positions - span.slots, nearest, axis=1)
        return positions, span.context if span.context.ndim == 1 else jnp.take_along_axis(span.context, nearest, axis=1)

    def last_rows(self, stored: Array | None, rows: Float[Array, "batch 1 time dim"]) -> Array:
        """Each group's last row, from a cache and this call's rows. A group that is not yet whole has 0."""
        ends = self.ends((rows if stored is None else stored).shape[2])
        fresh = ends - self.span.start[:, None]
        found = jnp.where((fresh < self.span.lengths[:, None])[:, None, :, None], _rows_at(rows, fresh), 0)
        return found if stored is None else jnp.where((fresh < 0)[:, None, :, None], _rows_at(stored, ends), found)


def _rows_at(rows: Float[Array, "batch 1 slots dim"], index: Int[Array, "batch groups"]) -> Array:
    return jnp.take_along_axis(rows[:, 0], index.clip(0)[..., None], axis=1, mode="clip")[:, None]
