"""y = x Wᵀ. The fast form widens W from its stored type a tile at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxref.kernels.precision import HIGHEST, einsum
from jaxref.kernels.tiles import computed_once, tiles
from jaxref.weights.matrix import Matrix

# XLA's CPU backend widens a matrix as it reads it only if the vector is under 16 KiB.
FUSED_COLUMNS = 2040


def plain(x: Float[Array, "*shape columns"], matrix: Float[Array, "rows columns"]) -> Float[Array, "*shape rows"]:
    return jnp.matmul(x, matrix.T, precision=HIGHEST)


def product(x: Float[Array, "*shape columns"], weight: Matrix) -> Float[Array, "*shape rows"]:
    vectors, stored = x.reshape(-1, x.shape[-1]), weight.replace(low_rank=None)
    if len(vectors) == 1 and not weight.packed and weight.rows <= weight.rows_at_once:
        y = _of_one_vector(vectors, stored)
    else:
        y = _by_tile(vectors, stored, lambda tile, dtype: tile.values(dtype))
    if weight.low_rank is not None:
        y += plain(plain(vectors, weight.low_rank.down.astype(x.dtype)), weight.low_rank.up.astype(x.dtype))
    return y.reshape(*x.shape[:-1], weight.rows)


def product_by_head(x: Float[Array, "batch time heads columns"], weight: Matrix) -> Array:
    """Each head through its own matrix of a stack."""
    y = einsum("bthc,hrc->bthr", x, weight.values(x.dtype))
    if weight.low_rank is not None:
        inner = einsum("bthc,hkc->bthk", x, weight.low_rank.down.astype(x.dtype))
        y += einsum("bthk,hrk->bthr", inner, weight.low_rank.up.astype(x.dtype))
    return y


def minimums_product(x: Float[Array, "*shape blocks"], weight: Matrix) -> Float[Array, "*shape rows"]:
    """The product with the constants that Q4_1 and Q5_1 add to their blocks."""
    y = _by_tile(x.reshape(-1, x.shape[-1]), weight, lambda tile, dtype: tile.minimums(dtype))
    return y.reshape(*x.shape[:-1], weight.rows)


def _by_tile(vectors: Array, weight: Matrix, widened: Callable[[Matrix, np.dtype], Array]) -> Array:
    def of_tile(vectors: Array, tile: Matrix) -> Array:
        return plain(vectors, widened(tile, vectors.dtype))

    most_rows = min(tiles().weight_elements // weight.columns, weight.rows_at_once)
    if weight.rows <= most_rows:
        return jax.checkpoint(of_tile)(vectors, weight)  # a backward pass widens the matrix again, and does not keep it
    stacks = weight.map_row_tiles(lambda tile, _: of_tile(vectors, tile), most_rows)
    return jnp.concatenate([stack.swapaxes(0, 1).reshape(len(vectors), -1) for stack in stacks], axis=1)


def _of_one_vector(vector: Float[Array, "1 columns"], weight: Matrix) -> Float[Array, "1 rows"]:
    """The product is bound by memory, so the widened matrix must never be written out."""
    if jax.default_backend() != "cpu":
        return (vector * weight.values(vector.dtype)).sum(axis=-1)[None]
    size = -(-weight.columns // -(-weight.columns // FUSED_COLUMNS))
    vector, matrix = computed_once(vector), weight.values(vector.dtype)
    spans = [slice(start, start + size) for start in range(0, weight.columns, size)]
    first, *rest = (plain(vector[:, span], matrix[:, span]) for span in spans)
    return sum(rest, first)
