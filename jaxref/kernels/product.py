"""y = x Wᵀ. Both fast forms take W a tile at a time: one widens it from its stored type, and one takes its residues."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxref.kernels.fusing import device_has_kernels, on_gpu
from jaxref.kernels.precision import HIGHEST, einsum, matmul
from jaxref.kernels.residues import primitive as residues
from jaxref.kernels.residues.arithmetic import Plan
from jaxref.kernels.residues.choice import asked, takes_residues
from jaxref.kernels.tiles import computed_once, tiles
from jaxref.weights.matrix import Matrix
from jaxref.weights.packing import has_few_bits

# XLA's CPU backend widens a matrix as it reads it only if the vector is under 16 KiB.
FUSED_COLUMNS = 2040
# For a float32 product in pieces. With fewer vectors or weights, it saves less than its launches cost.
SUMMED_AT_ONCE, FEWEST_VECTORS, FEWEST_WEIGHTS = 256, 64, 1 << 21


def plain(x: Float[Array, "*shape columns"], matrix: Float[Array, "rows columns"]) -> Float[Array, "*shape rows"]:
    return matmul(x, matrix.T)


def product(x: Float[Array, "*shape columns"], weight: Matrix) -> Float[Array, "*shape rows"]:
    vectors, stored = x.reshape(-1, x.shape[-1]), weight.replace(low_rank=None)
    if len(vectors) == 1 and not weight.packed and weight.rows <= weight.rows_at_once and asked() != "residues":
        y = _of_one_vector(vectors, stored)
    else:
        y = _by_tile(vectors, stored, _of_tile)
    if weight.low_rank is not None:
        y += plain(plain(vectors, weight.low_rank.down.astype(x.dtype)), weight.low_rank.up.astype(x.dtype))
    return y.reshape(*x.shape[:-1], weight.rows)


def by_residues(tokens: int, weight: Matrix, dtype: np.dtype) -> bool:
    moduli = len(Plan.of(_bits(weight)).moduli)
    return dtype == jnp.float64 and takes_residues(tokens, weight.rows, weight.columns, moduli)


def _of_tile(vectors: Array, tile: Matrix) -> Array:
    if by_residues(len(vectors), tile, vectors.dtype):
        return residues.product(vectors, tile.values(vectors.dtype), _bits(tile))
    if _by_pieces(vectors, tile):
        return on_gpu(
            lambda both: in_pieces(*both), lambda both: plain(both[0], both[1].astype(np.float32)), (vectors, tile.data)
        )
    return plain(vectors, tile.values(vectors.dtype))


def _by_pieces(vectors: Array, tile: Matrix) -> bool:
    fits = vectors.dtype == jnp.float32 and tile.data.dtype == jnp.bfloat16 and tile.columns % SUMMED_AT_ONCE == 0
    return fits and len(vectors) >= FEWEST_VECTORS and tile.data.size >= FEWEST_WEIGHTS and device_has_kernels()


def in_pieces(x: Float[Array, "tokens columns"], matrix: Float[Array, "rows columns"]) -> Float[Array, "tokens rows"]:
    """A float32 is exactly the sum of three bfloat16, whose products with a bfloat16 matrix a GPU makes far faster.

    Its sums of them are cut short and not rounded, so those of the largest piece are kept to a few columns each.
    """
    high = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    middle = jax.lax.reduce_precision(x - high, exponent_bits=8, mantissa_bits=7)
    small = jnp.stack([middle, x - high - middle]).astype(jnp.bfloat16)
    parts = (each.reshape(len(each), -1, SUMMED_AT_ONCE) for each in (high.astype(jnp.bfloat16), matrix))
    exact = functools.partial(jnp.einsum, precision=HIGHEST, preferred_element_type=np.float32)
    return exact("tpc,rpc->ptr", *parts).sum(axis=0) + exact("ptc,rc->ptr", small, matrix).sum(axis=0)


def _bits(weight: Matrix) -> tuple[int, int]:
    stored = (np.float16 if has_few_bits(weight.kind) else np.float64) if weight.packed else weight.data.dtype
    return residues.FLOAT64_BITS, residues.bits_for(stored)


def product_by_head(x: Float[Array, "batch time heads columns"], weight: Matrix) -> Array:
    """Each head through its own matrix of a stack."""
    y = einsum("bthc,hrc->bthr", x, weight.values(x.dtype))
    if weight.low_rank is not None:
        inner = einsum("bthc,hkc->bthk", x, weight.low_rank.down.astype(x.dtype))
        y += einsum("bthk,hrk->bthr", inner, weight.low_rank.up.astype(x.dtype))
    return y


def minimums_product(x: Float[Array, "*shape blocks"], weight: Matrix) -> Float[Array, "*shape rows"]:
    """The product with the constants that Q4_1 and Q5_1 add to their blocks."""
    y = _by_tile(x.reshape(-1, x.shape[-1]), weight, lambda x, tile: plain(x, tile.minimums(x.dtype)))
    return y.reshape(*x.shape[:-1], weight.rows)


def _by_tile(vectors: Array, weight: Matrix, of_tile: Callable[[Array, Matrix], Array]) -> Array:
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
