"""Hyper-connections: several residual streams, which each layer reads and writes through learned gates."""

import jax
from jax import Array
from jaxtyping import Float

from jaxref.layers.linear import linear
from jaxref.layers.norm import rms_norm
from jaxref.spec import HyperConnections, Norm
from jaxref.weights.matrix import Weights


def norm_streams(norm: Norm, streams: int, x: Float[Array, "*shape streams*width"], gain: Array) -> Array:
    """Each stream normed alone, with its own part of the gain."""
    return rms_norm(norm, x.reshape(*x.shape[:-1], streams, -1), gain.reshape(streams, -1)).reshape(x.shape)


def read_streams(
    spec: HyperConnections, norm: Norm, weights: Weights, stream: Float[Array, "*shape streams*width"]
) -> tuple[Float[Array, "*shape width"], Float[Array, "*shape streams"] | None]:
    """A layer's input, and how strongly its output is to be added to each stream."""
    normed = norm_streams(norm, spec.streams, stream, weights["norm"])
    gates = jax.nn.sigmoid(linear(jax.nn.silu(linear(normed, weights["mix_down"]) / spec.streams), weights["mix_up"]))
    x = (gates * normed).reshape(*stream.shape[:-1], spec.streams, -1).mean(axis=-2)
    if "inject" not in weights:
        return x, None
    return x, 2 * jax.nn.sigmoid(linear(normed, weights["inject"]) / spec.streams)


def write_streams(stream: Array, y: Float[Array, "*shape width"], strengths: Float[Array, "*shape streams"]) -> Array:
    return stream + (strengths[..., None] * y[..., None, :]).reshape(stream.shape)
