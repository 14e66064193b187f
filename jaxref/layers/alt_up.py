"""AltUp: of several streams, a block computes only the active one, and updates the others from that.

    predicted[i] = stream[i] + Σ_j P[i, j] stream[j]
    out[i] = predicted[i] + (1 + C[i]) (computed - predicted[active])

`computed` is what the block's sublayers make of predicted[active]. P is a linear function of the modalities of
stream[active], and C of those of `computed`, where modalities(x) = tanh(R norm(x) / width).
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxref.kernels.precision import einsum
from jaxref.layers.declaration import Declarations, Initial, Scope, Use, Vectors, site, weight
from jaxref.layers.linear import linear, projection
from jaxref.layers.mean_of_streams import Apart, MeanOfStreams
from jaxref.layers.norm import Norm

PREDICTED = "the active stream as it was predicted"  # left in `at.shared`, with the router, until the correction


@dataclass(frozen=True)
class ActiveStream:
    """Reads the active stream, and makes it (itself + y) * `then`."""

    hyper: MeanOfStreams
    norm: Norm
    active: int
    then: float = 1.0

    def read(self, stream: Array, at: Scope) -> tuple[Vectors, Apart | None]:
        return self.norm(self._apart(stream)[:, :, self.active], "norm", at), None

    def add(self, stream: Array, y: Vectors, updated: Any) -> Array:
        apart = self._apart(stream)
        return apart.at[:, :, self.active].set((apart[:, :, self.active] + y) * self.then).reshape(stream.shape)

    def declare(self, width: int) -> Declarations:
        return self.norm.declare("norm", width, trained=True)

    def _apart(self, stream: Array) -> Apart:
        return stream.reshape(*stream.shape[:2], self.hyper.streams, -1)

    def _modalities(self, x: Vectors, at: Scope) -> Array:
        return jnp.tanh(linear(self.norm(x, "modalities_norm", at) / x.shape[-1], "modalities", at))


@dataclass(frozen=True)
class Predicting(ActiveStream):
    """A block's first sublayer predicts all the streams before it reads."""

    def read(self, stream: Array, at: Scope) -> tuple[Vectors, Apart]:
        apart = self._apart(stream)
        mixes = linear(self._modalities(apart[:, :, self.active], at), "prediction", at)
        mixes = at("predictions", mixes.reshape(*apart.shape[:3], -1))
        predicted = apart + einsum("btij,btjw->btiw", mixes, apart)
        at.shared[PREDICTED] = predicted[:, :, self.active], Scope(at.weights, at.span)
        return self.norm(predicted[:, :, self.active], "norm", at), predicted

    def add(self, stream: Array, y: Vectors, updated: Apart) -> Array:
        return super().add(updated.reshape(stream.shape), y, None)

    def declare(self, width: int) -> Declarations:
        streams = self.hyper.streams
        yield from self.norm.declare("modalities_norm", width)
        yield from projection("modalities", streams, width, trained=False)
        yield from projection("prediction", streams**2, streams, trained=False)
        meaning = "how much of each stream is added to each"
        yield site("predictions", meaning, streams=streams, sources=streams).given(steps=1)
        yield from super().declare(width)


@dataclass(frozen=True)
class Correcting(ActiveStream):
    """A block's last sublayer corrects all the streams. It reads the active one, and adds to all but the first."""

    scaled: bool = True  # what it reads has a learned scale

    def read(self, stream: Array, at: Scope) -> tuple[Vectors, Apart]:
        apart, (predicted, router) = self._apart(stream), at.shared.pop(PREDICTED)
        computed = apart[:, :, self.active]
        shares = at("corrections", 1 + linear(self._modalities(computed, router), "correction", at))
        corrected = apart.at[:, :, self.active].set(predicted) + shares[..., None] * (computed - predicted)[:, :, None]
        x = corrected[:, :, self.active]
        return x * at.weights["scale"].astype(x.dtype) if self.scaled else x, corrected

    def add(self, stream: Array, y: Vectors, updated: Apart) -> Array:
        return updated.at[:, :, 1:].add(y[:, :, None]).reshape(stream.shape)

    def declare(self, width: int) -> Declarations:
        streams = self.hyper.streams
        yield from projection("correction", streams, streams, trained=False)
        yield site("corrections", "how much of the change each stream takes", streams=streams).given(steps=4)
        if self.scaled:
            yield weight("scale", Use.OTHER, Initial(1.0), channels=width)
