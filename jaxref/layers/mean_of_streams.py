"""The ends of a model with several streams, whose head reads their mean.

If they are `projected`, every stream but the first goes through a matrix at each end, and gets the first's size.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxref.kernels.product import product_by_head
from jaxref.layers.declaration import Declarations, Scope, Use, Vectors, site, weight
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import Norm

Apart = Float[Array, "batch time streams width"]
LEAST_SQUARE = 1e-5


@dataclass(frozen=True)
class MeanOfStreams:
    streams: int
    projected: bool = False

    def join(self, norm: Norm) -> "Averaging":
        return Averaging(self, norm)

    def spread(self, stream: Array, at: Scope) -> Array:
        """From copies of the embedding to the streams that the first block reads. These values have no sites."""
        return self.through("spread", stream, Scope(at.weights, at.span)).reshape(stream.shape)

    def through(self, role: str, stream: Array, at: Scope) -> Apart:
        apart = stream.reshape(*stream.shape[:2], self.streams, -1)
        if not self.projected:
            return apart
        first, others = apart[:, :, :1], linear(apart[:, :, 1:], role, at, product_by_head)
        # A root of 0, as of a row of padding, would have no slope.
        wanted = jnp.maximum(jnp.mean(first**2, axis=-1), jnp.finfo(stream.dtype).tiny)
        factors = at(f"{role}_factors", jnp.sqrt(wanted) / jnp.sqrt(jnp.maximum(jnp.mean(others**2, -1), LEAST_SQUARE)))
        return jnp.concatenate([first, others * factors[..., None]], axis=2)

    def declare_spread(self, width: int) -> Declarations:
        if self.projected:
            yield weight("spread", Use.PROJECTION, heads=self.streams - 1, outputs=width, inputs=width)


@dataclass(frozen=True)
class Averaging:
    hyper: MeanOfStreams
    norm: Norm

    def read(self, stream: Array, at: Scope) -> tuple[Vectors, None]:
        return self.norm(self.hyper.through("gather", stream, at).mean(axis=2), "norm", at), None

    def declare(self, width: int, *, adds: bool = False) -> Declarations:
        if self.hyper.projected:
            others = self.hyper.streams - 1
            yield from projection("gather", width, width, trained=False, stack=others)
            yield site("gather_factors", "which give each stream the first one's size", streams=others).given(steps=1)
        yield from self.norm.declare("norm", width, trained=True)
