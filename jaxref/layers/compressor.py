"""The compressor, which makes one key of each group of `size` neighbouring tokens.

Each token makes a proposal and a gate. Channel by channel, the group's key is Σ softmax(gate + offset) proposal over
its tokens. It is normed, and rotated to the group's first position. With `overlap`, a token makes two of each: the
first for the next group, and the second for its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxref.kernels.convolution import latest
from jaxref.kernels.groups import Groups
from jaxref.kernels.span import pad_time
from jaxref.layers.declaration import Declarations, Scope, Vectors, weight
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import Norm
from jaxref.layers.rope import Rope

# The proposals and the gates of the last tokens, which a group that is not yet complete will need.
Tail = Float[Array, "batch reach 2 channels"]


@dataclass(frozen=True)
class Compressor:
    size: int
    dim: int
    overlap: bool

    @property
    def members(self) -> int:
        return self.size * (1 + self.overlap)

    @property
    def channels(self) -> int:
        return self.dim * (1 + self.overlap)

    def apply(
        self, x: Vectors, tail: Tail, rope: Rope, norm: Norm, at: Scope
    ) -> tuple[Float[Array, "batch time 1 dim"], Tail]:
        """The key of the group that each token completes, or 0 if it completes none."""
        span, groups = at.span, Groups(at.span, self.size)
        proposals = linear(x, "proposal", at)
        gates = linear(x, "gate", at) + at.weights["offsets"].astype(x.dtype)[groups.places]
        history = jnp.concatenate([tail, jnp.stack([proposals, gates], axis=2)], axis=1)

        proposals, gates = self._by_group(history, groups)
        pooled = (jax.nn.softmax(gates, axis=2) * proposals).sum(axis=2)

        keys = pooled.repeat(self.size, axis=1)[:, : x.shape[1]]
        keys = norm(jnp.where(groups.completes[..., None], keys, 0), "norm", at)
        keys = rope.rotate(keys[:, :, None], rope.angles(span.positions - groups.places, span.context, x.dtype))
        return keys, latest(history, span.lengths, self.members - 1)

    def _by_group(self, history: Array, groups: Groups) -> tuple[Array, Array]:
        """The proposals and the gates, [batch, groups, members, dim]. Each `size` tokens complete one group at most."""
        size, (batch, time) = self.size, groups.span.tokens.shape
        firsts, members = jnp.arange(0, time, size, dtype=jnp.int32), jnp.arange(self.members, dtype=jnp.int32)
        ends = firsts + pad_time(groups.completes, len(firsts) * size).reshape(batch, -1, size).argmax(axis=2)
        found = history.at[jnp.arange(batch, dtype=jnp.int32)[:, None, None], ends[..., None] + members].get(
            mode="clip"
        )
        depths = jnp.take_along_axis(groups.span.slots - groups.starts, ends, axis=1)[..., None] - members[::-1]
        if self.overlap:
            found = jnp.concatenate([found[:, :, :size, :, : self.dim], found[:, :, size:, :, self.dim :]], axis=2)
        proposals, gates = jnp.unstack(found, axis=3)
        return proposals, jnp.where(depths[..., None] < 0, -jnp.inf, gates)

    def declare(self, width: int, norm: Norm, *, trained: bool = True) -> Declarations:
        for role in ("proposal", "gate"):
            parts = ((f"{role}_for_next_group", self.dim), (role, self.dim)) if self.overlap else ()
            yield from projection(role, self.channels, width, "mixer_in", trained=trained, parts=parts)
        yield weight("offsets", members=self.size, channels=self.channels)
        yield from norm.declare("norm", self.dim)

    def init_tail(self, zeros: Callable[..., Array]) -> Tail:
        return zeros(self.members - 1, 2, self.channels)
