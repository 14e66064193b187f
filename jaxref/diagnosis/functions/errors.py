"""Puts random errors of an engine's size into each primitive of a program."""

import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from jaxref.diagnosis.engine.noise import FLOAT32_FUNCTIONS, LOST_TERMS, uniform
from jaxref.diagnosis.functions import primitives
from jaxref.diagnosis.functions.arithmetic import TENSOR_FLOAT, KernelArithmetic, KernelPrecision
from jaxref.diagnosis.functions.walking import Value, evaluate, is_float
from jaxref.diagnosis.precisions import F32_UNIT, FP8_LOSS, FP8_PROMOTED_EVERY, FP8_SCATTER
from jaxref.errors import UnsupportedError
from jaxref.hooks import grids
from jaxref.hooks.grids import Grid
from jaxref.ops.pure.algorithms import STORED

FLUSHED = 2.0**-126  # float32's smallest normal number, below which a kernel may give zero
IN_ORDER = 0.75  # units for each root of a term, which is the error of a sum that is taken one term after another
LONG_SUM = 4096
# Tensor cores align the terms of a sum to the largest, and cut each short. These figures are fitted to an H100.
CUT_EVERY_TERM, IN_THREE_PARTS = 0.1 * F32_UNIT, 2 * F32_UNIT
STRAYING = 0.5  # a random walk strays from its line by 1/√12 of its length, and a uniform error is 1/√3 of its bound
EXPONENTIAL_LEANS = F32_UNIT  # at most. The hardware's exp2 is not rounded to nearest: an H200's is half a unit low
TILE_TERMS = 32  # after which CUTLASS, and so torch's float32 attention, adds its sum to a correctly rounded one
GRIDS = {"float32": grids.float32, "float16": grids.float16, "bfloat16": grids.bfloat16}


class Errors:
    """One trace of a program. A seed of 0 gives the exact run, so one compilation serves them all.

    Truncation scatters a product, and shrinks it. A run has the share `cut` of that shrinking, whatever its seed.
    """

    def __init__(self, arithmetic: KernelArithmetic, seed: Array, cut: Array) -> None:
        self._arithmetic, self._seed, self._cut, self._draws = arithmetic, seed, cut, itertools.count(1)
        self._stored_on: Grid | None = None

    def spelled_out(self) -> "Errors":
        """For an algorithm that is written in a kernel's own order, and marks what it stores. The rest is fused."""
        inner = copy.copy(self)
        inner._arithmetic, inner._stored_on = replace(self._arithmetic, fused=True), self._arithmetic.intermediate
        return inner

    def constant(self, array: Any) -> Value:
        array = jnp.asarray(array)
        return Value(jnp.asarray(array, jnp.float64) if is_float(array.dtype) else array, table=True)

    def rounded_operand(self, value: Value) -> Value:
        stored = self._arithmetic.stored
        return Value(self._held(value, stored).array, stored is self._arithmetic.multiplied)

    def result(self, value: Value, grid: Grid) -> Array:
        """As the kernel writes it out."""
        if not is_float(value.array.dtype) or (value.narrow and grid is self._arithmetic.multiplied):
            return value.array
        return self._moved(value.array, _half_step(value.array, grid) * self._draw(value.array))

    def __call__(self, equation: JaxprEqn, given: list[Value]) -> list[Value]:
        name, outputs = equation.primitive.name, _types(equation.outvars)
        if name not in primitives.KNOWN:
            raise UnsupportedError(f"the function uses JAX's primitive {name!r}, whose rounding error is not known")
        floats = [value for value in given if is_float(value.array.dtype)]
        table = all(value.table for value in floats)
        if name in primitives.CASTS and is_float(outputs[0].dtype):
            return [self._cast(equation, given[0])]
        if name == "name" and equation.params["name"] == STORED and self._stored_on:
            return [self._rounded(given[0], self._stored_on)]
        if name in primitives.EXACT or not is_float(outputs[0].dtype):
            results = evaluate(equation, *(value.array for value in given))
            kept = floats[:1] if name == "pad" else floats
            narrow = all(value.narrow for value in kept) and not table
            if equation.primitive.multiple_results:
                return [Value(result, narrow, table) for result in results]
            return [Value(results, narrow, table, _carried_drift(equation, given, results), flipped=name == "rev")]
        if name in primitives.PRODUCTS and not (table and _terms(equation) == 1):
            return [self._product(equation, given)]
        if not table:
            given = [self._held(value, self._arithmetic.intermediate) if value.table else value for value in given]
        return [self._sum(equation, given, table) if name in primitives.SUMS else self._plain(equation, given, table)]

    def _plain(self, equation: JaxprEqn, given: list[Value], table: bool) -> Value:
        name, arrays = equation.primitive.name, [value.array for value in given]
        result, grid = evaluate(equation, *arrays), grids.float32 if table else self._arithmetic.intermediate
        drift = _carried_drift(equation, given, result)
        factors = {"mul": equation.invars, "div": equation.invars[1:]}.get(name, ())
        exact = any(map(_is_power_of_two, factors))
        # FP8 operands come with scales, which a kernel applies to the product and not to them.
        scaled = exact or (bool(factors) and self._arithmetic.precision == KernelPrecision.FP8)
        narrow = scaled and any(value.narrow and value.array.size > 1 for value in given)
        if exact:
            return Value(result, narrow, table, drift)
        size = _half_step(result, grid)
        if name in primitives.ADDITIONS:  # no more is lost than the smaller term
            size = jnp.minimum(size, 2 * jnp.minimum(jnp.abs(arrays[0]), jnp.abs(arrays[1])))
        elif name in primitives.FUNCTIONS:
            reach = jnp.maximum(jnp.abs(result), 0.5 * (name in primitives.BOUNDED))
            if name in primitives.EXPONENTIALS:
                reach *= 1 + jnp.minimum(jnp.abs(arrays[0]), 100) / FLOAT32_FUNCTIONS
            size = jnp.maximum(size, FLOAT32_FUNCTIONS * F32_UNIT * reach)
            if name == "exp":  # a decay is applied again and again, so an error that leans one way adds up
                result = self._moved(result, EXPONENTIAL_LEANS * result * self._draw(jnp.zeros(())))
        narrow |= grid is self._arithmetic.multiplied
        return Value(self._moved(result, size * self._draw(result)), narrow, table, drift)

    def _sum(self, equation: JaxprEqn, given: list[Value], table: bool) -> Value:
        def summed(change: Any) -> Array:
            return evaluate(equation, *(change(v.array) if is_float(v.array.dtype) else v.array for v in given))

        result = evaluate(equation, *(value.array for value in given))
        if equation.primitive.name == "select_and_scatter_add":  # its second operand only says where the terms go
            return self._accumulated(result, result**2, 1, table)
        if equation.primitive.name == "reduce_sum":
            terms = given[0].array.size // max(result.size, 1)
            if given[0].drift is not None and not self._stored_on:
                result += evaluate(equation, given[0].drift)
            if terms == 1:
                return replace(given[0], array=result, drift=None)
            squares = summed(jnp.square)
            if (
                terms > LONG_SUM
            ):  # of positive terms, where a few large ones swamp the rest, as in a vocabulary's softmax
                swamping = jnp.where(summed(lambda x: jnp.minimum(x, 0)) == 0, jnp.sqrt(squares), 0)
                result = self._moved(result, -2 * LOST_TERMS * F32_UNIT * terms * swamping * (1 + self._draw(result)))
            return self._accumulated(result, squares, terms, table)
        return self._accumulated(result, summed(jnp.square), summed(lambda x: (x != 0).astype(x.dtype)), table)

    def _product(self, equation: JaxprEqn, given: list[Value]) -> Value:
        arithmetic, terms = self._arithmetic, _terms(equation)
        left, right = (self._held(value, arithmetic.multiplied).array for value in given)
        result = evaluate(equation, left, right)
        if equation.primitive.name == "triangular_solve":
            return self._accumulated(result, jnp.mean(result**2, axis=(-2, -1), keepdims=True), terms, False)
        # A fused backward pass takes Σ p dp as Σ out * out_grad, from values that were rounded apart. What cancels
        # exactly in the formula then does not. So a sum over this product meets another evaluation of it.
        drift = evaluate(equation, self._jolt(left, arithmetic.stored), right)
        drift += evaluate(equation, left, self._jolt(right, arithmetic.stored))
        squares = evaluate(equation, left**2, right**2)
        if not arithmetic.fused and (pieces := _pieces(equation, given[1])) > 1:
            partial = jnp.sqrt(squares / 6 + result**2 / 3)
            result = self._moved(result, math.sqrt(pieces) * self._jolt(partial, arithmetic.intermediate))
        if arithmetic.precision == KernelPrecision.FP8:
            share = min(FP8_PROMOTED_EVERY / max(terms, 1), 1) if arithmetic.fused else 1
            partial = jnp.sqrt(squares * share * (1 / 2 - share / 3) + (result * share) ** 2 / 3)
            # Each term is cut towards zero, and more of them are, the larger the sum has grown.
            loss = FP8_LOSS * min(math.sqrt(terms * share / FP8_PROMOTED_EVERY), 10)
            signs = evaluate(equation, jnp.sign(left), jnp.sign(right))
            scatter = FP8_SCATTER * (0.65 if arithmetic.fused else 1) * math.sqrt(3 * terms) * self._draw(result)
            result = self._moved(result, partial * (scatter - loss * signs))
        elif arithmetic.multiplied is not grids.float32:
            # Where the terms cancel, the partial sums were still large, and so is what was cut from them.
            straying = _straying(result, squares, terms) * self._draw(result)
            result = self._moved(result, CUT_EVERY_TERM * terms * (straying - result))
        elif arithmetic.may_truncate and equation.primitive.name == "dot_general":  # cuDNN's convolutions do not
            result = self._truncated(equation, left, right, result, squares)
        return replace(self._accumulated(result, squares, terms, False), drift=drift)

    def _truncated(self, equation: JaxprEqn, left: Array, right: Array, result: Array, squares: Array) -> Array:
        """Each term that is not zero costs a share of the partial sum, which strays from the line to the result."""
        terms = jnp.maximum(evaluate(equation, *((x != 0).astype(x.dtype) for x in (left, right))), 1)
        in_tiles = self._arithmetic.precision == KernelPrecision.F32
        lost = IN_THREE_PARTS + 2 * CUT_EVERY_TERM * (jnp.minimum(terms, TILE_TERMS) if in_tiles else terms)
        straying = _straying(result, squares, terms) * self._draw(result)
        return self._moved(result * (1 - self._cut * lost), lost * straying)

    def _accumulated(self, result: Array, squares: Array, terms: Array | int, table: bool) -> Value:
        """A sum is taken in float32, where its partial sums are as large as its terms allow even if it cancels."""
        grid = grids.float32 if table else self._arithmetic.intermediate
        summing = (IN_ORDER * F32_UNIT) ** 2 * terms * (squares / 6 + result**2 / 3)
        size = jnp.sqrt(summing + _half_step(result, grid) ** 2)
        return Value(self._moved(result, size * self._draw(result)), grid is self._arithmetic.multiplied, table)

    def _cast(self, equation: JaxprEqn, value: Value) -> Value:
        result, (before, after) = evaluate(equation, value.array), _types([*equation.invars, *equation.outvars])
        if not is_float(before.dtype):
            return Value(result, table=True)
        if after.dtype.itemsize >= before.dtype.itemsize or before.dtype == after.dtype:
            return replace(value, array=result)
        if (grid := GRIDS.get(after.dtype.name)) is None:
            raise UnsupportedError(f"the function casts to {after.dtype}: pass the rounded values as an operand")
        return self._rounded(replace(value, array=result), grid)

    def _rounded(self, value: Value, grid: Grid) -> Value:
        x, multiplied = value.array, self._arithmetic.multiplied
        if value.narrow and grid.significant_bits >= multiplied.significant_bits:
            return value
        return Value(self._moved(x, self._jolt(x, grid)), grid is multiplied, value.table)

    def _held(self, value: Value, grid: Grid) -> Value:
        """`value` as an operation reads it, in a type that may not hold it."""
        x = value.array
        if value.narrow or not is_float(x.dtype):
            return value
        steps, spacing = grid.in_steps(x)
        if grid is TENSOR_FLOAT:  # truncation errs as rounding does, about a mean of half a step
            # A library chooses for each product whether it truncates, so in its algorithm they do not all shrink alike.
            cut = self._moved(self._cut, jnp.sign(self._draw(self._cut)) / 2) if self._stored_on else self._cut
            x -= cut * jnp.where(jnp.isfinite(x) & (jnp.round(steps) != steps), jnp.sign(x) * spacing / 2, 0)
        # The engine rounds the very same number, so the size of its error is known, and is zero if the type holds it.
        return replace(value, array=self._moved(x, (jnp.round(steps) - steps) * spacing * jnp.sign(self._draw(x))))

    def _jolt(self, x: Array, grid: Grid) -> Array:
        return _half_step(x, grid) * self._draw(x)

    def _draw(self, x: Array) -> Array:
        return uniform(x, self._seed * np.uint32(0x01000193) + np.uint32(next(self._draws)))

    def _moved(self, x: Array, error: Array) -> Array:
        return x + jnp.where((self._seed != 0) & jnp.isfinite(error), error, 0)


def _half_step(x: Array, grid: Grid) -> Array:
    """The largest error of rounding x. What lies below the finest step is lost, and errs by no more than itself."""
    return jnp.minimum(jnp.maximum(grid.in_steps(x)[1] / 2, FLUSHED), 2 * jnp.abs(x))


def _straying(result: Array, squares: Array, terms: Array | int) -> Array:
    """How far a sum's partial sums stray from the line to its result, as the bound of a uniform error."""
    return STRAYING * jnp.sqrt(jnp.maximum(squares - result**2 / jnp.maximum(terms, 1), 0))


def _carried_drift(equation: JaxprEqn, given: list[Value], result: Array) -> Array | None:
    name = equation.primitive.name
    linear = name in primitives.MOVES | primitives.ADDITIONS | primitives.SCALINGS
    if not linear or all(value.drift is None for value in given):
        return None
    return evaluate(equation, *(v.array if v.drift is None else v.array + v.drift for v in given)) - result


def _types(atoms: Sequence[Any]) -> list[Any]:
    return [atom.aval for atom in atoms]


def _is_power_of_two(atom: Any) -> bool:
    return isinstance(atom, Literal) and np.ndim(atom.val) == 0 and abs(math.frexp(float(atom.val))[0]) == 0.5


def _terms(equation: JaxprEqn) -> int:
    """How many terms each element of a product sums."""
    left, right = (each.shape for each in _types(equation.invars))
    match equation.primitive.name:
        case "dot_general":
            return math.prod(left[axis] for axis in equation.params["dimension_numbers"][0][0])
        case "conv_general_dilated":
            taps = math.prod(right) // max(right[equation.params["dimension_numbers"].rhs_spec[0]], 1)
            return max(taps // math.prod(equation.params["lhs_dilation"]), 1)
    return left[-1]


def _pieces(equation: JaxprEqn, right: Value) -> int:
    """A convolution's backward pass may add up rounded products, as torch's does on a CPU. This is how many."""
    if equation.primitive.name != "conv_general_dilated":
        return 1
    layout, shape = equation.params["dimension_numbers"], right.array.shape
    if right.flipped:  # the input's gradient, with a product for each tap
        return math.prod(shape[axis] for axis in layout.rhs_spec[2:]) // math.prod(equation.params["lhs_dilation"])
    # The weight's gradient sums over the first axis, with a product for each image.
    return shape[0] if layout.lhs_spec[1] == layout.rhs_spec[1] == 0 else 1
