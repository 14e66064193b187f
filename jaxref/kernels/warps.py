"""Tiles for the GPU's fastest float64 matrix instruction, in a Pallas kernel. Triton's `dot` has half its rate.

The instruction is run by a *warp* of 32 threads, which stand in 8 *lines* of 4 *places*. Of each block of 8 x 8
numbers, a thread holds the two at [line, 2 place] and [line, 2 place + 1]. So an array here has one element for each
thread of a program, and a `Tile` lists the arrays of a matrix by row and column. Each warp has a matrix of its own.
"""

import functools
import itertools
from importlib import import_module
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive

# Adds [16, 4] times the transpose of [8, 4] to [16, 8].
INSTRUCTION = "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {$0, $1, $2, $3}, {$4, $5}, {$6}, {$7, $8, $9, $10};"
HEIGHT = 16  # the fewest rows of a left operand

Tile = list[list[Array]]


class Threads:
    """Those of one program. Each first row or column is a multiple of 8, and may differ by warp."""

    def __init__(self, warps: int) -> None:
        index = jnp.arange(32 * warps, dtype=jnp.int32)
        self.warp, self.line, self.place = index >> 5, index >> 2 & 7, index & 3

    def rows(self, first: Any, count: int) -> list[Array]:
        return [first + row + self.line for row in range(0, count, 8)]

    def zeros(self, rows: int, columns: int) -> Tile:
        return [[jnp.zeros(self.line.shape, jnp.float64)] * (columns // 4) for _ in range(rows // 8)]

    def load(self, matrices: Any, member: tuple, row: Any, rows: int, column: Any, columns: int) -> Tile:
        """An operand, in float64. The order of a sum is free, so a thread takes neighbours, which it loads at once."""
        size = min(count := columns // 4, 16 // matrices.dtype.itemsize)  # Triton deals a longer load to other threads
        runs = [_runs(column + count * self.place + first, size) for first in range(0, count, size)]
        return [
            [one.astype(jnp.float64) for run in runs for one in _apart(matrices[*member, own[:, None], run])]
            for own in self.rows(row, rows)
        ]

    def store(self, matrix: Any, row: Any, column: Any, tile: Tile) -> None:
        runs = _runs(column + 2 * self.place, 2)
        for index, own in zip(self.rows(row, 8 * len(tile)), tile, strict=True):
            for first in range(0, len(own), 2):
                pair = jnp.concatenate([each[:, None] for each in own[first : first + 2]], axis=1)
                matrix[index[:, None], runs + 4 * first] = pair

    def times(self, a: Tile, b: Tile, total: Tile | None = None) -> Tile:
        """total + a bᵀ."""
        total = [list(row) for row in total or self.zeros(8 * len(a), 8 * len(b))]
        for k, j, i in itertools.product(range(len(a[0])), range(len(b)), range(0, len(a), 2)):
            upper, lower, pair = total[i], total[i + 1], slice(2 * j, 2 * j + 2)
            sums = multiply_add(a[i][k], a[i + 1][k], b[j][k], *upper[pair], *lower[pair])
            upper[pair], lower[pair] = sums[:2], sums[2:]
        return total


def _runs(firsts: Array, size: int) -> Array:
    return firsts[:, None] + jnp.arange(size, dtype=jnp.int32)[None]


def _apart(runs: Array) -> list[Array]:
    return [lax.reshape(each, runs.shape[:1]) for each in lax.split(runs, [1] * runs.shape[1], axis=1)]


def multiply_add(*operands: Array) -> list[Array]:
    return _instruction().bind(*operands)


@functools.cache
def _instruction() -> Primitive:
    """Pallas's `elementwise_inline_asm` fails on an instruction with more than one result."""
    triton, instruction = import_module("jax._src.pallas.triton.lowering"), Primitive("multiply_add")
    instruction.multiple_results = True
    instruction.def_abstract_eval(lambda *operands: operands[3:])

    @triton.register_lowering(instruction)
    def lowered(_: Any, *operands: Any) -> list:
        types, registers = [each.type for each in operands[3:]], ",".join(["=d"] * 4 + ["d"] * 7)
        return list(triton.tt_dialect.ElementwiseInlineAsmOp(types, INSTRUCTION, registers, False, 1, operands).results)

    return instruction
