"""Both ends of a model: the embedding, and the head."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxref.hooks.arithmetic import Controls, Engine, Operand, Record
from jaxref.kernels.tiles import tiles
from jaxref.layers.activations import softcap
from jaxref.layers.hyper_connections import read_streams
from jaxref.layers.linear import linear
from jaxref.layers.norm import rms_norm
from jaxref.spec import Head
from jaxref.weights.matrix import Matrix, Weights

Starts = Int[Array, " batch"] | np.ndarray  # the position of each row's first token


def embed(table: Matrix, rows: Int[Array, "batch time"], scale: float, streams: int, dtype: np.dtype) -> Array:
    return jnp.tile(table.look_up(rows, dtype) * scale, streams)


def head_input(spec: Head, weights: Weights, stream: Array) -> Float[Array, "batch time width"]:
    if spec.hyper:
        return read_streams(spec.hyper, spec.norm, weights, stream)[0]
    return rms_norm(spec.norm, stream, weights["norm"])


def _engine(controls: Controls, start: Starts, stream: Array) -> Engine:
    return Engine(controls, jnp.arange(stream.shape[1], dtype=jnp.int32) + start[:, None])


def project(spec: Head, x: Operand, matrix: Matrix) -> Array:
    return softcap(linear(x, matrix) / spec.divisor, spec.softcap)


def logits(
    spec: Head, weights: Weights, matrix: Matrix, stream: Array, start: Starts, controls: Controls
) -> Float[Array, "batch time rows"]:
    """The logits of the tokens that `matrix` has rows for: the whole vocabulary, or a slice of it."""
    return project(spec, _engine(controls, start, stream).operand("head_in", head_input(spec, weights, stream)), matrix)


class Likelihood(NamedTuple):
    """What scoring needs of the logits, over part of the vocabulary or all of it."""

    log_total: Float[Array, "batch time"]  # log Σ exp(logit)
    target: Float[Array, "batch time"]  # the target's logit, or 0 if it lies in another part
    peak: Float[Array, "batch time"]

    def merge(self, other: "Likelihood") -> "Likelihood":
        log_total = jnp.logaddexp(self.log_total, other.log_total)
        return Likelihood(log_total, self.target + other.target, jnp.maximum(self.peak, other.peak))

    @property
    def loss(self) -> Float[Array, "batch time"]:
        return self.log_total - self.target


def likelihood(
    spec: Head,
    weights: Weights,
    matrix: Matrix,
    stream: Array,
    start: Starts,
    targets: Int[Array, "batch time"],
    controls: Controls,
) -> Likelihood:
    """Scores `targets`, counted from the first row of `matrix`, a tile of the vocabulary at a time."""
    x = _engine(controls, start, stream).operand("head_in", head_input(spec, weights, stream))
    x.read_by(matrix.kind)
    most_rows = min(tiles().logit_elements // targets.size, tiles().weight_elements // matrix.columns)

    def score_tile(tile: Matrix, first: Array) -> Likelihood:
        scores = project(spec, x, tile)
        here = (targets >= first) & (targets < first + tile.rows)
        target = jnp.take_along_axis(scores, (targets - first)[..., None], axis=-1, mode="clip")[..., 0]
        peak = lax.stop_gradient(scores.max(axis=-1))
        log_total = peak + jnp.log(jnp.exp(scores - peak[..., None]).sum(axis=-1))
        return Likelihood(log_total, jnp.where(here, target, 0), peak)

    parts = jax.tree.map(
        lambda *stacks: jnp.concatenate(stacks), *matrix.map_row_tiles(score_tile, max(most_rows, 256))
    )
    return Likelihood(jax.nn.logsumexp(parts.log_total, axis=0), parts.target.sum(axis=0), parts.peak.max(axis=0))


def head_record(spec: Head, weights: Weights, kind: str, stream: Array, start: Starts, controls: Controls) -> Record:
    """The margins of what a head of the stored type `kind` reads, without the cost of the logits."""
    engine = _engine(controls, start, stream)
    engine.operand("head_in", head_input(spec, weights, stream)).read_by(kind)
    return engine.record
