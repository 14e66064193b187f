"""The product from residues as a JAX primitive. It is bilinear, so each of its derivatives is such a product too."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Float

from jaxref.kernels.residues.arithmetic import LONGEST_ROW, Groups, Plan, multiply, split

# The bits that a row is given, by its type. A narrow element is exact unless it is far below its row's norm: for
# bfloat16, under 2^-34 of it. Beside a float64 operand, these take 12, 13 and 14 moduli.
NARROW_BITS, FLOAT32_BITS, FLOAT64_BITS = 42, 50, 51
BYTES_A_SUM = 768  # of a device's memory, for each result whose int32 sums are held at once
HOST_SUMS = 1 << 22  # where a device does not tell its size
LARGE = 1 << 27  # multiplications, from which a GPU is better served by a product for each modulus than by a batch
# A GPU's int8 operands are filled up to multiples of these. XLA gives wrong sums there for rows of a few columns.
SIDE, DEPTH = 16, 64


def bits_for(dtype: Any) -> int:
    return {8: FLOAT64_BITS, 4: FLOAT32_BITS}.get(np.dtype(dtype).itemsize, NARROW_BITS)


def product(
    a: Float[Array, "*batch a_rows columns"],
    b: Float[Array, "*batch b_rows columns"],
    bits: tuple[int, int] = (FLOAT64_BITS, FLOAT64_BITS),
) -> Float[Array, "*batch a_rows b_rows"]:
    """a bᵀ, of float64 arrays."""
    return _product.bind(a, b, bits=bits)


def dot_general(a: Array, b: Array, dimension_numbers: Any, *_: Any, **__: Any) -> Array:
    """As `lax.dot_general`."""

    def as_rows(x: Array, summed: Any, batch: Any) -> tuple[Array, tuple[int, ...]]:
        axes = batch, [axis for axis in range(x.ndim) if axis not in (*summed, *batch)], summed
        sizes = [tuple(x.shape[axis] for axis in part) for part in axes]
        rows = x.transpose([axis for part in axes for axis in part]).reshape(*sizes[0], *map(math.prod, sizes[1:]))
        return rows.astype(jnp.float64), sizes[1]

    (a, a_shape), (b, b_shape) = map(as_rows, (a, b), *dimension_numbers)
    return product(a, b).reshape((*a.shape[:-2], *a_shape, *b_shape))


def _computed(a: Array, b: Array, *, bits: tuple[int, int], on_gpu: bool = False) -> Array:
    (*batch, rows, columns), plan = a.shape, Plan.of(bits)
    if not (a.size and b.size):
        return jnp.zeros((*batch, rows, b.shape[-2]), a.dtype)
    if columns > LONGEST_ROW:
        a, b = (_in_pieces(x, -1, -(-columns // LONGEST_ROW)) for x in (a, b))
        return _computed(a, b, bits=bits, on_gpu=on_gpu).sum(axis=0)
    if on_gpu and (rows % SIDE or b.shape[-2] % SIDE or columns % DEPTH):
        whole = (_filled(_filled(x, -1, DEPTH), -2, SIDE) for x in (a, b))
        return _computed(*whole, bits=bits, on_gpu=True)[..., :rows, : b.shape[-2]]
    apart = on_gpu and a.size * b.shape[-2] >= LARGE
    groups: Groups = [(p,) for p in plan.moduli] if apart else [plan.moduli]
    right = split(b, plan.bits[1], groups)

    def of_rows(a: Array) -> Array:
        return multiply(split(a, plan.bits[0], groups), right, groups)

    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    side = SIDE if on_gpu else 1
    count = min(rows // side, -(-rows * b.size // columns // (memory // BYTES_A_SUM if memory else HOST_SUMS)))
    if count == 1:
        return of_rows(a)
    pieces = jnp.moveaxis(lax.map(of_rows, _in_pieces(_filled(a, -2, count * side), -2, count)), 0, -3)
    return pieces.reshape(*batch, -1, b.shape[-2])[..., :rows, :]


def _filled(x: Array, axis: int, multiple: int) -> Array:
    return jnp.pad(x, [(0, -size % multiple * (each == axis % x.ndim)) for each, size in enumerate(x.shape)])


def _in_pieces(x: Array, axis: int, count: int) -> Array:
    """Equal pieces of an axis that is filled with zeros, along a new first axis."""
    axis, x = axis % x.ndim, _filled(x, axis, count)
    return jnp.moveaxis(x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :]), axis, 0)


def _transposed(cotangent: Any, a: Any, b: Any, *, bits: tuple[int, int]) -> tuple[Array | None, Array | None]:
    if type(cotangent) is ad.Zero:
        return None, None
    if ad.is_undefined_primal(a):
        return product(cotangent, b.mT, (FLOAT64_BITS, bits[1])), None
    return None, product(cotangent.mT, a.mT, (FLOAT64_BITS, bits[0]))


def _batched(operands: Any, axes: Any, *, bits: tuple[int, int]) -> tuple[Array, int]:
    """If only one operand is mapped, it gains rows, so that the other is split once."""
    (a, b), (a_axis, b_axis) = operands, axes
    if a_axis is None:
        y, axis = _batched((b, a), (b_axis, None), bits=(bits[1], bits[0]))
        return y.mT, axis
    if b_axis is not None:
        return product(jnp.moveaxis(a, a_axis, 0), jnp.moveaxis(b, b_axis, 0), bits), 0
    a = jnp.moveaxis(a, a_axis, -3)
    y = product(lax.collapse(a, a.ndim - 3, a.ndim - 1), b, bits)
    return y.reshape(*a.shape[:-1], b.shape[-2]), a.ndim - 3


_product = Primitive("residue_product")
_product.def_impl(jax.jit(product, static_argnames="bits"))
_product.def_abstract_eval(lambda a, b, bits: a.update(shape=(*a.shape[:-1], b.shape[-2]), weak_type=False))
ad.defjvp(
    _product,
    lambda tangent, a, b, bits: product(tangent, b, (FLOAT64_BITS, bits[1])),
    lambda tangent, a, b, bits: product(a, tangent, (bits[0], FLOAT64_BITS)),
)
ad.primitive_transposes[_product] = _transposed
batching.primitive_batchers[_product] = _batched
for _platform in (None, "gpu"):
    _form = jax.enable_x64(True)(functools.partial(_computed, on_gpu=bool(_platform)))
    mlir.register_lowering(_product, mlir.lower_fun(_form, multiple_results=False), _platform)
