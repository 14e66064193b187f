"""Each tile of rows times its own expert's matrix, as one Pallas kernel that widens the weights in its registers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxref.kernels.fusing import device_has_kernels, result_like, triton_settings
from jaxref.kernels.product import by_residues
from jaxref.kernels.warps import HEIGHT, Threads, Tile
from jaxref.weights.matrix import Matrix


class Tiling(NamedTuple):
    height: int  # the most rows of a tile
    rows: int  # of a matrix
    columns: int
    warps: int


TILING = Tiling(32, 128, 16, 4)


def handles(stacks: list[Matrix], dtype: Any) -> bool:
    def fits(stack: Matrix) -> bool:
        whole_blocks = stack.rows % TILING.rows == stack.columns % TILING.columns == 0
        plain = type(stack) is Matrix and not stack.packed and stack.low_rank is None
        return whole_blocks and plain and not by_residues(TILING.height, stack, dtype)

    return bool(stacks) and dtype == jnp.float64 and device_has_kernels() and all(map(fits, stacks))


def height_for(mean_load: int) -> int:
    return TILING.height if mean_load >= TILING.height else HEIGHT


class ByTile(Matrix):
    """A stack of matrices as one: each tile of rows meets its own expert's. A tile whose expert is -1 gives 0."""

    experts: Int[Array, " tiles"] | Any = None

    @classmethod
    def of(cls, stack: Matrix, experts: Array) -> "ByTile":
        return cls(stack.data, stack.kind, stack.columns, experts=experts)

    def through(self, _: Callable[..., Array], x: Float[Array, "tiles height columns"]) -> Array:
        return product(x, self.data, self.experts)


def product(
    x: Float[Array, "tiles height columns"],
    stack: Float[Array, "experts rows columns"],
    experts: Int[Array, " tiles"],
) -> Float[Array, "tiles height rows"]:
    from jax.experimental import pallas  # slow to import

    (tiles, height, columns), (count, rows, _), tiling = x.shape, stack.shape, TILING
    blocks = rows // tiling.rows

    def tile(index: Array) -> Array:
        return lax.div(index, jnp.int32(blocks))

    def block(index: Array) -> Array:
        return lax.rem(index, jnp.int32(blocks))

    return pallas.pallas_call(
        functools.partial(_kernel, tiling),
        result_like((tiles, height, rows), x.dtype),
        grid=(tiles * blocks,),
        in_specs=[
            pallas.BlockSpec((1,), lambda index: (tile(index),)),
            pallas.BlockSpec((None, height, columns), lambda index: (tile(index), 0, 0)),
            pallas.BlockSpec((count, tiling.rows, columns), lambda index: (0, block(index), 0)),
        ],
        out_specs=pallas.BlockSpec((None, height, tiling.rows), lambda index: (tile(index), 0, block(index))),
        compiler_params=triton_settings(tiling.warps, stages=1),
        name="experts",
    )(experts, x, stack)


def _kernel(tiling: Tiling, expert: Any, x: Any, stack: Any, out: Any) -> None:
    """The warps share the tile, and each takes its own rows of the matrix."""
    threads, expert, (height, columns) = Threads(tiling.warps), expert[0], x.shape
    rows = tiling.rows // tiling.warps
    first = threads.warp * rows

    def add(step: Array, total: Tile) -> Tile:
        span = step * tiling.columns, tiling.columns
        weights = threads.load(stack, (expert,), first, rows, *span)
        return threads.times(threads.load(x, (), 0, height, *span), weights, total)

    steps = jnp.where(expert < 0, 0, jnp.int32(columns // tiling.columns))
    threads.store(out, 0, first, lax.fori_loop(jnp.int32(0), steps, add, threads.zeros(height, rows)))
