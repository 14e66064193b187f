"""The tokens of one call, and where they stand."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.core import Tracer
from jaxtyping import Bool, Float, Int


class GivenEmbeddings(struct.PyTreeNode):
    """Vectors that take the place of some tokens' embeddings, as an image's do."""

    vectors: Float[Array, "batch time width"]
    where: Bool[Array, "batch time"]
    # Deepstack's, which are 0 at other tokens: one to add after each of the first layers, and one after the last.
    between_layers: Float[Array, "batch time levels width"] | None = None
    before_head: Float[Array, "batch time width"] | None = None

    def entering(self, stream: Array, layer: Any) -> Array:
        """The stream as this layer reads it."""
        if (levels := self.between_layers) is None:
            return stream
        level = jnp.take(levels, layer - 1, axis=2, mode="clip").astype(stream.dtype)
        return stream + jnp.where((layer >= 1) & (layer <= levels.shape[2]), level, 0)


class Sight(struct.PyTreeNode):
    """Where tokens lie on the axes of an image, and which others they see there."""

    shifts: Int[Array, "batch time axes"] | None = None  # from a token's position, on each axis
    axis_of_pair: tuple[int, ...] = struct.field(pytree_node=False, default=(0,))  # by which each pair of rope turns
    lags: Int[Array, "batch time"] | None = None  # after each token, how far images have set later positions back
    ahead: Int[Array, "batch time"] | None = None  # how many later tokens each sees
    # In a layer with a window: that number, and how many earlier ones it sees at most.
    window_ahead: Int[Array, "batch time"] | None = None
    window_behind: Int[Array, "batch time"] | None = None


class Span(struct.PyTreeNode):
    """Each row is `lengths` tokens from the slot `start`, then padding. LongRope chooses by `context`.

    A token's *slot* is its row in the caches. Its *position* is what rope sees, which is the slot unless one is given.
    """

    tokens: Int[Array, "batch time"]
    start: Int[Array, " batch"]
    lengths: Int[Array, " batch"]
    context: Int[Array, " batch"] | Int[Array, "batch time"]  # in a packed row, each sequence may have its own
    position_ids: Int[Array, "batch time"] | None = None
    # Where several sequences are packed in a row: the slot at which each token's own began.
    segment_starts: Int[Array, "batch time"] | None = None
    embeddings: GivenEmbeddings | None = None
    # The position of slot 0. Layers that group their keys need it to be a multiple of a group's size.
    origin: Int[Array, " batch"] | None = None
    visible: Bool[Array, "batch time slots"] | None = None  # where guesses branch: the only slots that each token sees
    sight: Sight | None = None

    @classmethod
    def of(cls, rows: Sequence[np.ndarray], time: int, start: Any = 0, context: Any = None) -> "Span":
        """Sequences of any lengths as one batch on the host. Without a `context`, each row's is its length."""
        lengths, tokens = np.array([len(row) for row in rows], np.int32), np.zeros((len(rows), time), np.int32)
        for padded, row in zip(tokens, rows, strict=True):
            padded[: len(row)] = row
        context = lengths if context is None else context
        start, context = (np.full(len(rows), each, np.int32) for each in (start, context))
        return cls(tokens, start, lengths, context)  # type: ignore[arg-type]

    @property
    def slots(self) -> Int[Array, "batch time"]:
        return self.start[:, None] + jnp.arange(self.tokens.shape[1], dtype=jnp.int32)

    @property
    def positions(self) -> Int[Array, "batch time"]:
        if self.position_ids is not None:
            return self.position_ids
        return self.slots if self.origin is None else self.slots + self.origin[:, None]

    @property
    def pair_shifts(self) -> Int[Array, "batch time pairs"] | int:
        """What each pair of rope adds to a token's position."""
        if self.sight is None or self.sight.shifts is None:
            return 0
        return self.sight.shifts[..., np.array(self.sight.axis_of_pair)]

    @jax.jit
    def set_back(self, lags: Int[Array, "batch capacity"]) -> "Span":
        """With the positions that follow earlier images, given the `lags` after each slot."""
        before = jnp.take_along_axis(lags, self.start[:, None] - 1, axis=1, mode="clip")
        began = jnp.zeros_like(self.slots) if self.segment_starts is None else self.segment_starts
        lag = jnp.where(began < self.start[:, None], before, 0)
        own: Any = self.sight or Sight(jnp.zeros_like(lag)[..., None], lags=jnp.zeros_like(lag))
        return self.replace(sight=own.replace(shifts=own.shifts - lag[..., None], lags=own.lags + lag))

    @property
    def depths(self) -> Int[Array, "batch time"] | None:
        """How many tokens of its own sequence come before each, where a row is packed."""
        return None if self.segment_starts is None else self.slots - self.segment_starts

    @property
    def valid(self) -> Bool[Array, "batch time"]:
        return jnp.arange(self.tokens.shape[1], dtype=jnp.int32) < self.lengths[:, None]

    @property
    def known_end(self) -> int | None:
        """One more than the highest position of any token, if the host can tell."""
        parts = self.start, self.lengths, self.position_ids
        if any(isinstance(part, Tracer) or not getattr(part, "is_fully_addressable", True) for part in parts):
            return None
        if self.position_ids is None:
            return int(np.max(np.asarray(self.start) + np.asarray(self.lengths)))
        valid = np.arange(self.tokens.shape[1]) < np.asarray(self.lengths)[:, None]
        return int(np.where(valid, np.asarray(self.position_ids) + 1, 0).max())


def pad_time(array: Any, time: int, value: int = 0) -> Any:
    """[batch, time, ...], filled up to `time`."""
    if array.shape[1] == time:
        return array
    widths = [(0, 0), (0, time - array.shape[1])] + [(0, 0)] * (array.ndim - 2)
    return (np if isinstance(array, np.ndarray) else jnp).pad(array, widths, constant_values=value)
