"""Hyper-connections whose streams are mixed by a doubly stochastic matrix, which Sinkhorn's iteration makes.

A layer reads norm(Σ_i reads[i] stream[i]), and then stream[j] becomes Σ_i carries[i, j] stream[i] + writes[j] y. All
three sets of weights come from one projection of the normed streams. With no iterations, each stream is carried on.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxref.kernels.precision import einsum
from jaxref.layers.declaration import Declarations, Initial, Scope, Use, Vectors, site, weight
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import Norm

Square = Float[Array, "batch time streams streams"]


@dataclass(frozen=True)
class SinkhornConnections:
    streams: int
    iterations: int
    epsilon: float
    most_write: float = 2.0
    least_write: float = 0.0

    def join(self, norm: Norm) -> "SinkhornStreams":
        return SinkhornStreams(self, norm)


class Mixing(NamedTuple):
    writes: Float[Array, "batch time streams"]
    carries: Square | None


@dataclass(frozen=True)
class SinkhornStreams:
    hyper: SinkhornConnections
    norm: Norm

    def read(self, stream: Array, at: Scope) -> tuple[Vectors, Mixing | None]:
        """The head only reads, and so has only the first set of weights."""
        streams, epsilon = self.hyper.streams, self.hyper.epsilon
        mix = linear(self.norm(stream, "streams_norm", at), "mix", at)
        scales, base = (at.weights[role].astype(mix.dtype) for role in ("mix_scales", "mix_base"))

        def part(number: int, size: int) -> Array:
            own = slice(number * streams, number * streams + size)
            return mix[..., own] * scales[number] + base[own]

        reads = at("reads", jax.nn.sigmoid(part(0, streams)) + epsilon)
        x = self.norm(einsum("bts,btsw->btw", reads, self._apart(stream)), "norm", at)
        if len(scales) == 1:
            return x, None
        writes = at("writes", self.hyper.most_write * jax.nn.sigmoid(part(1, streams)) + self.hyper.least_write)
        if not self.hyper.iterations:
            return x, Mixing(writes, None)
        carries = self._doubly_stochastic(part(2, streams**2).reshape(*reads.shape, streams))
        return x, Mixing(writes, at("carries", carries))

    def add(self, stream: Array, y: Vectors, mixing: Mixing) -> Array:
        carried = self._apart(stream)
        if mixing.carries is not None:
            carried = einsum("btij,btiw->btjw", mixing.carries, carried)
        return (carried + mixing.writes[..., None] * y[..., None, :]).reshape(stream.shape)

    def _doubly_stochastic(self, logits: Square) -> Square:
        def normalised(matrix: Square, axis: int) -> Square:
            return matrix / (matrix.sum(axis, keepdims=True) + self.hyper.epsilon)

        def iteration(matrix: Square, _: None) -> tuple[Square, None]:
            return normalised(normalised(matrix, -1), -2), None

        first = normalised(jax.nn.softmax(logits) + self.hyper.epsilon, -2)
        return lax.scan(iteration, first, length=self.hyper.iterations - 1)[0]

    def _apart(self, stream: Array) -> Float[Array, "batch time streams width"]:
        return jnp.reshape(stream, (*stream.shape[:2], self.hyper.streams, -1))

    def declare(self, width: int, *, adds: bool = True) -> Declarations:
        streams = self.hyper.streams
        sizes = (streams, streams, streams**2)[: 3 if self.hyper.iterations else 2] if adds else (streams,)
        yield from self.norm.declare("streams_norm", None)
        parts = tuple(zip(("reads", "writes", "carries"), sizes, strict=False))
        yield from projection("mix", sum(sizes), streams * width, trained=False, parts=parts)
        yield weight("mix_scales", Use.OTHER, Initial(0.01), parts=len(sizes))
        yield weight("mix_base", outputs=sum(sizes)).given(parts=parts)
        yield site("reads", "each stream's share in the input", streams=streams).given(steps=1)
        yield from self.norm.declare("norm", width, trained=True)
        if adds:
            yield site("writes", "how strongly the output is added to each stream", streams=streams).given(steps=1)
        if len(sizes) == 3:
            meaning = "how much of each stream goes to each"
            yield site("carries", meaning, sources=streams, streams=streams).given(steps=1)
