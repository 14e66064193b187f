"""The ways in which a layer reads the residual stream, and adds to it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxref.layers.alt_up import ActiveStream
from jaxref.layers.declaration import Declarations, Initial, Scope, Use, Vectors, weight
from jaxref.layers.linear import linear, projection
from jaxref.layers.mean_of_streams import Averaging, MeanOfStreams
from jaxref.layers.norm import Norm
from jaxref.layers.sinkhorn import SinkhornConnections, SinkhornStreams

Stream = Float[Array, "batch time streams*width"]
Strengths = Float[Array, "batch time streams"]


@dataclass(frozen=True)
class Residual:
    """stream + layer(norm(stream)). Without a `norm`, the layer reads the stream as it is."""

    norm: Norm | None

    hyper = None

    def read(self, stream: Stream, at: Scope) -> tuple[Vectors, Strengths | None]:
        return self.norm(stream, "norm", at) if self.norm else stream, None

    def add(self, stream: Stream, y: Vectors, strengths: Strengths | None) -> Stream:
        return stream + y

    def declare(self, width: int, *, adds: bool = True) -> Declarations:
        return self.norm.declare("norm", width, trained=True) if self.norm else ()


@dataclass(frozen=True)
class GatedResidual:
    """alpha stream + beta layer(norm(stream)), by channel. beta = sigmoid(gate / temperature), alpha = √(1 - beta²)."""

    norm: Norm
    temperature: float | None  # None if the checkpoint holds alpha and beta themselves

    hyper = None
    least_square = 1e-3  # of alpha

    def read(self, stream: Stream, at: Scope) -> tuple[Vectors, tuple[Array, Array]]:
        x, stored = self.norm(stream, "norm", at), [at.weights[role].astype(stream.dtype) for role in self._roles]
        if self.temperature is None:
            return x, (stored[0], stored[1])
        beta, rest = (jax.nn.sigmoid(sign * stored[0] / self.temperature) for sign in (1, -1))
        return x, (jnp.sqrt(jnp.maximum(rest * (1 + beta), self.least_square)), beta)

    def add(self, stream: Stream, y: Vectors, shares: tuple[Array, Array]) -> Stream:
        return shares[0] * stream + shares[1] * y

    @property
    def _roles(self) -> tuple[str, ...]:
        return ("alpha", "beta") if self.temperature is None else ("residual_gate",)

    def declare(self, width: int) -> Declarations:
        yield from self.norm.declare("norm", width, trained=True)
        for role in self._roles:
            yield weight(role, Use.OTHER, Initial(0.0 if self.temperature else 0.5**0.5), channels=width)


@dataclass(frozen=True)
class HyperConnections:
    """The residual stream is `streams` widths wide; each layer reads and writes a learned mix of them."""

    streams: int
    rank: int

    def join(self, norm: Norm) -> "MixedStreams":
        return MixedStreams(self, norm)


@dataclass(frozen=True)
class MixedStreams:
    hyper: HyperConnections
    norm: Norm

    def read(self, stream: Stream, at: Scope) -> tuple[Vectors, Strengths | None]:
        """A layer's input, and how strongly its output is to be added to each stream."""
        streams = self.hyper.streams
        normed = norm_streams(self.norm, streams, stream, "norm", at)
        gates = jax.nn.sigmoid(linear(jax.nn.silu(linear(normed, "mix_down", at) / streams), "mix_up", at))
        x = (gates * normed).reshape(*stream.shape[:-1], streams, -1).mean(axis=-2)
        return x, 2 * jax.nn.sigmoid(linear(normed, "inject", at) / streams) if "inject" in at.weights else None

    def add(self, stream: Stream, y: Vectors, strengths: Strengths | None) -> Stream:
        assert strengths is not None
        return stream + (strengths[..., None] * y[..., None, :]).reshape(stream.shape)

    def declare(self, width: int, *, adds: bool = True) -> Declarations:
        streams, rank = self.hyper.streams, self.hyper.rank
        yield from self.norm.declare("norm", streams * width, trained=True, streams=streams)
        yield from projection("mix_down", rank, streams * width, trained=False)
        yield from projection("mix_up", streams * width, rank, trained=False)
        if adds:
            yield from projection("inject", streams, streams * width, trained=False)


Hyper = HyperConnections | SinkhornConnections | MeanOfStreams
Join = Residual | GatedResidual | MixedStreams | SinkhornStreams | ActiveStream


def reader_of(hyper: Hyper | None, norm: Norm) -> Residual | MixedStreams | SinkhornStreams | Averaging:
    """How a head reads the stream."""
    return hyper.join(norm) if hyper else Residual(norm)


def norm_streams(norm: Norm, streams: int, x: Stream, role: str, at: Scope) -> Stream:
    """Each stream normed alone, with its own part of the gain."""
    return norm(x.reshape(*x.shape[:-1], streams, -1), role, at).reshape(x.shape)
