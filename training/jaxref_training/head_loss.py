"""The loss at the head with its gradient, in one pass over the vocabulary.

    cross-entropy = log Z - z[target]
    KL(base || model) = log Z - log Z_base + Σ p_base (z_base - z)

Each sum over the vocabulary is one number a token, so a tile of the vocabulary can give its share and that share's
slope together. The logits are then neither kept for a backward pass nor computed twice.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxref.kernels.tiles import tiles
from jaxref.layers.activations import softcap
from jaxref.layers.head import head_input
from jaxref.layers.linear import linear
from jaxref.spec import Head
from jaxref.weights.matrix import Matrix, Weights

TOKENS_AT_ONCE = 512


class Rows(NamedTuple):
    stream: Float[Array, "*shape width"]
    anchored: Float[Array, "*shape width"] | None  # the base model's stream
    targets: Int[Array, "*shape"]
    shares: Float[Array, "*shape"]


class _Tangent(NamedTuple):
    """A function of each token's vector, to first order about one point."""

    value: Float[Array, "*tiles tokens"]
    slope: Float[Array, "*tiles tokens width"]

    @classmethod
    def of(cls, function: Callable[[Array], Array], point: Array) -> "_Tangent":
        value, pull_back = jax.vjp(function, point)
        return cls(value, *pull_back(jnp.ones_like(value)))


@jax.custom_jvp
def _at(tangent: _Tangent, point: Array) -> Array:
    """The function at the point where it was taken, with the derivative that it had there."""
    return tangent.value


@_at.defjvp
def _along_slope(primals: tuple[_Tangent, Array], tangents: tuple[_Tangent, Array]) -> tuple[Array, Array]:
    return primals[0].value, (primals[0].slope * tangents[1]).sum(axis=-1)


def loss_and_cotangent(spec: Head, anchor: float, weights: Weights, matrix: Matrix, rows: Rows) -> tuple[Array, Array]:
    """The loss as a vector of parts to be summed, and its gradient in `rows.stream`."""
    tokens = rows.targets.size
    count = -(-tokens // TOKENS_AT_ONCE)
    # The last group is filled with real tokens, which are sure to be finite, at a share of zero.
    index = np.arange(tokens + -tokens % count, dtype=np.int32).reshape(count, -1)
    groups = jax.tree.map(lambda array: array.reshape(tokens, *array.shape[2:])[index % tokens], rows)

    def of_group(group: Rows) -> tuple[Array, Array]:
        return jax.value_and_grad(_loss)(group.stream, group, spec, anchor, weights, matrix)

    losses, gradient = lax.map(of_group, groups._replace(shares=groups.shares * (index < tokens)))
    return losses, gradient.reshape(index.size, -1)[:tokens].reshape(rows.stream.shape)


def _loss(stream: Array, rows: Rows, spec: Head, anchor: float, weights: Weights, matrix: Matrix) -> Array:
    x = head_input(spec, weights, stream)
    point, x_base = lax.stop_gradient(x), None if rows.anchored is None else head_input(spec, weights, rows.anchored)

    def as_logits(products: Array) -> Array:
        return softcap(products / spec.divisor, spec.softcap)

    def summarise(tile: Matrix, _: Array) -> tuple:
        log_total = _Tangent.of(lambda x: jax.nn.logsumexp(as_logits(linear(x, tile)), axis=-1), point)
        if x_base is None:
            return (log_total,)
        base = as_logits(linear(x_base, tile))
        gap = _Tangent.of(lambda x: (jax.nn.softmax(base) * (base - as_logits(linear(x, tile)))).sum(axis=-1), point)
        return log_total, jax.nn.logsumexp(base, axis=-1), gap

    # A tile with fewer rows than columns would have a slope larger than its logits.
    most_rows = max(min(tiles().logit_elements // len(x), tiles().weight_elements // matrix.columns), matrix.columns)
    totals, *others = jax.tree.map(lambda *stacks: jnp.concatenate(stacks), *matrix.map_row_tiles(summarise, most_rows))
    log_total = jax.nn.logsumexp(_at(totals, x), axis=0)
    losses = log_total - as_logits((x * matrix.look_up(rows.targets, x.dtype)).sum(axis=-1))
    if others:
        base_totals, gaps = others
        gap = (jax.nn.softmax(base_totals, axis=0) * _at(gaps, x)).sum(axis=0)
        losses += anchor * (log_total - jax.nn.logsumexp(base_totals, axis=0) + gap)
    return (losses * rows.shares).sum()
