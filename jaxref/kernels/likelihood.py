"""-log softmax(logits)[target]. The fast forms take the vocabulary in tiles, and never hold all the logits."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import log_softmax, logsumexp
from jaxtyping import Float, Int

from jaxref.kernels.product import product
from jaxref.kernels.tiles import tiles
from jaxref.weights.matrix import Matrix

KEPT_LOGITS = 1 << 24  # for a backward pass. More than these, and than one tile, are computed again
TOKENS_AT_ONCE = 512  # whose slopes are held for every tile


class Likelihood(NamedTuple):
    """What scoring needs of the logits."""

    log_total: Float[Array, "*shape"]  # log Σ exp(logit)
    target: Float[Array, "*shape"]  # the target's logit, or 0 if these logits do not include it
    peak: Float[Array, "*shape"]

    @property
    def loss(self) -> Float[Array, "*shape"]:
        return self.log_total - self.target


def plain(logits: Float[Array, "*shape vocab"], targets: Int[Array, "*shape"]) -> Likelihood:
    peak = lax.stop_gradient(logits.max(axis=-1))
    log_total = peak + jnp.log(jnp.exp(logits - peak[..., None]).sum(axis=-1))
    target = jnp.take_along_axis(logits, targets[..., None], axis=-1, mode="clip")[..., 0]
    return Likelihood(log_total, jnp.where((targets >= 0) & (targets < logits.shape[-1]), target, 0), peak)


def divergence(base: Array, other: Array, floor: float = -jnp.inf) -> Array:
    """KL(base ‖ other) of log-probabilities. Those of the base at or below `floor` count for nothing."""
    return jnp.where(base <= floor, 0, jnp.exp(base) * (base - other)).sum(axis=-1)


def ids_of(tile: Matrix, first: Array | int) -> Int[Array, " rows"]:
    return first + jnp.arange(tile.rows, dtype=jnp.int32)


def by_tile(logits_of: Callable[[Matrix, Array], Array], matrix: Matrix, targets: Int[Array, "*shape"]) -> Likelihood:
    """`logits_of` takes some rows, and the first one's number."""
    parts = _over_vocabulary(
        lambda tile, first: plain(logits_of(tile, first), targets - first), matrix, targets.size, 256
    )
    return Likelihood(logsumexp(parts.log_total, axis=-1), parts.target.sum(axis=-1), parts.peak.max(axis=-1))


def with_slopes(
    as_logits: Callable[[Array, Array], Array],
    matrix: Matrix,
    x: Array,
    targets: Array,
    anchor: float,
    base: Array | None,
    own: float = 1.0,
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape width"]]:
    """Each token's own * loss + anchor * KL(base ‖ model), and its gradient in x, for a matrix that is frozen.

    `as_logits` takes products, and the ids of the tokens that they are for.

    What a tile adds is one number a token, so it can give that number's slope at once, and no logit is computed twice.
    """

    def of_group(group: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
        x, targets, base = group

        def summarise(tile: Matrix, first: Array) -> tuple:
            def logits(x: Array) -> Array:
                return as_logits(product(x, tile), ids_of(tile, first))

            functions = [lambda x: logsumexp(logits(x), axis=-1)]
            theirs = None if base is None else logits(base)
            if theirs is not None:
                functions += [lambda x: divergence(log_softmax(theirs), log_softmax(logits(x)))]
            values, slopes = zip(*(_with_gradient(function, x) for function in functions), strict=True)
            return values, slopes, None if theirs is None else logsumexp(theirs, axis=-1)

        def merged(values: tuple[Array, ...]) -> Array:
            if base is None:
                return own * logsumexp(values[0], axis=-1)
            # A divergence is that between the tiles, plus the mean of those within them.
            between = divergence(log_softmax(base_totals), log_softmax(values[0]))
            return own * logsumexp(values[0], axis=-1) + anchor * (
                between + (jax.nn.softmax(base_totals) * values[1]).sum(-1)
            )

        # A tile with fewer rows than columns would have a slope larger than its logits.
        values, slopes, base_totals = _over_vocabulary(summarise, matrix, len(x), matrix.columns)
        total, shares = _with_gradient(merged, values)
        rows = matrix.look_up(targets, x.dtype)
        target, slope = _with_gradient(lambda x: own * as_logits((x * rows).sum(axis=-1), targets), x)
        return total - target, sum((a[:, None] * b).sum(axis=-1) for a, b in zip(shares, slopes, strict=True)) - slope

    count = -(-targets.size // TOKENS_AT_ONCE)
    index = jnp.arange(targets.size + -targets.size % count, dtype=jnp.int32).reshape(count, -1) % targets.size
    groups = jax.tree.map(
        lambda rows: rows.reshape(targets.size, *rows.shape[targets.ndim :])[index], (x, targets, base)
    )
    losses, slopes = (each.reshape(index.size, -1)[: targets.size] for each in lax.map(of_group, groups))
    return losses.reshape(targets.shape), slopes.reshape(x.shape)


def _with_gradient(function: Callable[[Any], Array], point: Any) -> tuple[Array, Any]:
    """For a function that treats each token alone."""
    value, pull_back = jax.vjp(function, point)
    return value, pull_back(jnp.ones_like(value))[0]


def _over_vocabulary(function: Callable[[Matrix, Array], Any], matrix: Matrix, tokens: int, fewest_rows: int) -> Any:
    """The results of all the tiles, along a new last axis."""
    most_rows = max(min(tiles().logit_elements // tokens, tiles().weight_elements // matrix.columns), fewest_rows)
    kept = tokens * matrix.rows <= max(KEPT_LOGITS, tiles().logit_elements)
    stacks = matrix.map_row_tiles(function, min(most_rows, matrix.rows_at_once), kept)
    joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), *stacks)
    return jax.tree.map(functools.partial(jnp.moveaxis, source=0, destination=-1), joined)
