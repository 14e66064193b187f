"""Every projection: y = x Wᵀ + b, with W widened from its stored form a tile at a time."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxref.errors import UnsupportedError
from jaxref.hooks.arithmetic import Engine, Operand
from jaxref.hooks.roundings import Rounded
from jaxref.kernels.tiles import computed_once, tiles
from jaxref.precision import HIGHEST, einsum
from jaxref.weights.matrix import Matrix
from jaxref.weights.packing import block_minimums

# XLA's CPU backend widens a matrix as it reads it only if the vector is under 16 KiB.
FUSED_COLUMNS = 2040


def linear(x: Operand | Array, weight: Matrix, bias: Array | None = None) -> Float[Array, "*shape rows"]:
    """An `Operand` is read as an engine would round it for this weight; a bare array is read exactly."""
    read = x.read_by(weight.kind) if isinstance(x, Operand) else Rounded(x)
    tap = x.engine.tap if isinstance(x, Operand) else lambda point, values, weight: values
    vectors = tap("product_in", read.values.reshape(-1, read.values.shape[-1]), weight)
    dtype = vectors.dtype
    y = _tiled_product(vectors, weight.replace(low_rank=None))
    if weight.low_rank is not None:
        y += _product(_product(vectors, weight.low_rank.down.astype(dtype)), weight.low_rank.up.astype(dtype))
    if read.sum_error is not None:
        if not weight.packed:
            raise UnsupportedError(
                f"activations='ggml' needs the packed blocks of a {weight.kind} matrix: do not widen it"
            )
        # ggml multiplies each block's minimum by the stored sum of the activations, which is itself rounded.
        y += _product(read.sum_error.reshape(len(vectors), -1), block_minimums(weight.data, weight.kind, dtype))
    if bias is not None:
        y += bias.astype(dtype)
    return tap("product_out", y, weight).reshape(*read.values.shape[:-1], weight.rows)


def linear_by_head(
    x: Float[Array, "batch time heads columns"], weight: Matrix, engine: Engine
) -> Float[Array, "batch time heads rows"]:
    """Each head through its own matrix of a stack. No activation mode rounds what it reads."""
    x = engine.tap("product_in", x, weight)
    y = einsum("bthc,hrc->bthr", x, weight.values(x.dtype))
    if weight.low_rank is not None:
        inner = einsum("bthc,hkc->bthk", x, weight.low_rank.down.astype(x.dtype))
        y += einsum("bthk,hrk->bthr", inner, weight.low_rank.up.astype(x.dtype))
    return engine.tap("product_out", y, weight)


def _product(vectors: Float[Array, "count columns"], matrix: Float[Array, "rows columns"]) -> Array:
    return jnp.matmul(vectors, matrix.T, precision=HIGHEST)


@jax.checkpoint  # a backward pass widens the matrix again, instead of keeping it
def _widened_product(vectors: Array, weight: Matrix) -> Array:
    return _product(vectors, weight.values(vectors.dtype))


def _tiled_product(vectors: Float[Array, "count columns"], weight: Matrix) -> Float[Array, "count rows"]:
    if len(vectors) == 1 and not weight.packed:
        return _vector_product(vectors, weight)
    most_rows = tiles().weight_elements // weight.columns
    if weight.rows <= most_rows:
        return _widened_product(vectors, weight)
    stacks = weight.map_row_tiles(lambda tile, _: _product(vectors, tile.values(vectors.dtype)), most_rows)
    return jnp.concatenate([stack.swapaxes(0, 1).reshape(len(vectors), -1) for stack in stacks], axis=1)


def _vector_product(vector: Float[Array, "1 columns"], weight: Matrix) -> Float[Array, "1 rows"]:
    """One token: the product is bound by memory, so the widened matrix must never be written out."""
    parts = -(-weight.columns // FUSED_COLUMNS) if jax.default_backend() == "cpu" else 1
    size = -(-weight.columns // parts)
    vector, matrix = computed_once(vector), weight.values(vector.dtype)
    spans = [slice(start, start + size) for start in range(0, weight.columns, size)]
    first, *rest = (_product(vector[:, span], matrix[:, span]) for span in spans)
    return sum(rest, first)
