"""A weight matrix as the checkpoint stores it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from jaxref.errors import InputError, UnsupportedError
from jaxref.weights.packing import block_minimums, unpack
from jaxref.weights.scaled_rows import CODE_LEVELS, GROUP_INDEX
from jaxref.weights.schemes import Asks

FLOAT_KINDS = ("F64", "F32", "F16", "BF16")

# The weights of one block, or of the head, by role. A value is a Matrix, or a plain array for a vector.
Weights = dict[str, Any]


class LowRank(struct.PyTreeNode):
    """The matrix `up @ down`, added to a weight without being formed."""

    down: Float[Array, "*stack rank columns"]
    up: Float[Array, "*stack rows rank"]

    def select(self, entries: Callable[[Any], Any]) -> "LowRank":
        """Entries of the first axis: members of a stack, or else rows."""
        return LowRank(entries(self.down) if self.down.ndim > 2 else self.down, entries(self.up))

    def values(self, dtype: Any) -> Float[Array, "*stack rows columns"]:
        return jnp.matmul(self.up.astype(dtype), self.down.astype(dtype), precision=lax.Precision.HIGHEST)


class Matrix(struct.PyTreeNode):
    """[*stack, rows, columns]. `data` holds floats of any width, or each row's packed blocks as bytes.

    `kind` is the type in the checkpoint, such as "BF16" or "Q4_K". It outlives widening, since it decides how an engine
    rounds what this matrix reads. `asks` is what a quantisation config says of that. `shared` has the arrays that
    belong to no one row, each [*stack, n]: a group index, the levels of the codes, and the scales for `asks`.
    """

    data: Array
    kind: str = struct.field(pytree_node=False)
    columns: int = struct.field(pytree_node=False)
    low_rank: LowRank | None = None
    shared: dict[str, Array] = struct.field(default_factory=dict, kw_only=True)
    asks: Asks | None = struct.field(pytree_node=False, default=None, kw_only=True)
    # The significant bits to which an engine narrows the values as it loads them, where `check` imitates that.
    bits: int | None = struct.field(pytree_node=False, default=None, kw_only=True)

    in_memory = True

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.columns)

    @property
    def packed(self) -> bool:
        return self.data.dtype == jnp.uint8

    @property
    def rows_at_once(self) -> int:
        """The most rows that a product may ask for."""
        return self.rows

    def through(self, product: Callable[[Array, "Matrix"], Array], x: Array) -> Array:
        """`product(x, self)`. What stands for a stack of matrices chooses one for each row of x instead."""
        return product(x, self)

    def values(self, dtype: Any) -> Float[Array, "*stack rows columns"]:
        """The stored values, without the low-rank term."""
        if self.packed:
            return with_bits(unpack(self.data, self.kind, self.columns, np.dtype(dtype), self.shared), self.bits)
        if self.data.shape[-1] != self.columns:
            raise InputError(
                f"the packed bytes of a {self.kind} matrix were cast to {self.data.dtype}: use Model.widen"
            )
        return with_bits(self.data.astype(dtype), self.bits)

    def with_values(self, values: Float[Array, "*stack rows columns"]) -> "Matrix":
        """The matrix with floats in place of its codes, and without what only those needed."""
        shared = {name: array for name, array in self.shared.items() if name not in (GROUP_INDEX, CODE_LEVELS)}
        return self.replace(data=values, shared=shared)

    def plus(self, term: LowRank) -> "Matrix":
        """With `term` added, unmerged, to any low-rank term that it has."""
        if own := self.low_rank:
            term = LowRank(jnp.concatenate([own.down, term.down], -2), jnp.concatenate([own.up, term.up], -1))
        return self.replace(low_rank=term)

    def minimums(self, dtype: Any) -> Float[Array, "*stack rows blocks"]:
        """The constant that Q4_1 and Q5_1 add to each block."""
        if not self.packed:
            raise UnsupportedError(
                f"activations='ggml' needs the packed blocks of a {self.kind} matrix: do not widen it"
            )
        return block_minimums(self.data, self.kind, dtype)

    def member(self, index: Int[Array, ""]) -> "Matrix":
        """One matrix of a stack."""
        return jax.tree.map(lambda stack: _slice(stack, index, 1)[0], self)

    def take(self, ids: Int[Array, "*shape"]) -> "Matrix":
        """Rows by index, each clipped into range."""
        return self._select_rows(lambda array: jnp.take(array, ids, axis=0, mode="clip"))

    def tile(self, first: Int[Array, ""], size: int) -> "Matrix":
        return self._select_rows(lambda array: _slice(array, first, size))

    def map_row_tiles(
        self, function: Callable[["Matrix", Array], Any], most_rows: int, kept: bool = False
    ) -> list[Any]:
        """`function(tile, its first row)` over tiles of rows. A backward pass computes it afresh, unless it is `kept`.

        The results are stacked on a new first axis: one stack for the equal tiles, then one for any rows left over.
        """
        fewest = -(-self.rows // max(most_rows, 1))
        count = next((count for count in range(fewest, 2 * fewest) if self.rows % count == 0), fewest)
        size = -(-self.rows // count)
        end = self.rows - self.rows % size

        def stack_of(start: int, stop: int, size: int) -> Any:
            # A loop's own slices have the cheaper gradient, but they copy; stored weights are sliced where they lie.
            wide = self.data.dtype in (jnp.float32, jnp.float64)
            looped = self.data[start:stop].reshape(-1, size, self.columns) if wide else None

            def run(first_and_data: tuple[Array, Array | None]) -> Any:
                first, data = first_and_data
                tile = self.tile(first, size)
                return function(tile if data is None else tile.replace(data=data), first)

            return lax.map(
                run if kept else jax.checkpoint(run), (jnp.arange(start, stop, size, dtype=jnp.int32), looped)
            )

        return [stack_of(0, end, size)] + ([stack_of(end, self.rows, self.rows - end)] if end < self.rows else [])

    def look_up(self, ids: Int[Array, "*shape"], dtype: Any) -> Float[Array, "*shape columns"]:
        """Rows by index. An index out of range gives NaN, where JAX would give the nearest row."""
        taken = self.take(ids)
        rows = taken.values(dtype)
        if added := taken.low_rank:  # summed plainly, since a TPU has no float64 products
            rows += (added.up.astype(dtype)[..., None] * added.down.astype(dtype)).sum(axis=-2)
        return jnp.where(((ids >= 0) & (ids < self.rows))[..., None], rows, jnp.nan)

    def _select_rows(self, select: Callable[[Array], Array]) -> "Matrix":
        low_rank = self.low_rank and self.low_rank.replace(up=select(self.low_rank.up))
        return self.replace(data=select(self.data), low_rank=low_rank)


def with_bits(values: Array, bits: int | None) -> Array:
    """Rounded to so many significant bits, within the range of float32."""
    return lax.reduce_precision(values.astype(jnp.float32), 8, bits - 1).astype(values.dtype) if bits else values


def _slice(array: Array, start: Array, size: int) -> Array:
    """Part of the first axis."""
    return (
        _slice_bits(array, start, size) if array.dtype == jnp.bfloat16 else lax.dynamic_slice_in_dim(array, start, size)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _slice_bits(array: Array, start: Array, size: int) -> Array:
    """XLA's CPU backend would widen the whole of a bfloat16 array in order to slice it."""
    bits = lax.dynamic_slice_in_dim(lax.bitcast_convert_type(array, jnp.uint16), start, size)
    return lax.bitcast_convert_type(bits, jnp.bfloat16)


@_slice_bits.defjvp
def _same_slice_of_tangent(
    size: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return _slice_bits(*primals, size), lax.dynamic_slice_in_dim(tangents[0], primals[1], size)
