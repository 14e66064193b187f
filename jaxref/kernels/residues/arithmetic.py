"""a bᵀ by the Chinese remainder theorem, which is the second Ozaki scheme.

1. Each row of both operands is scaled by a power of two, and rounded to whole numbers. Nothing else is rounded until
   the result is.
2. The whole numbers are multiplied modulo each of a few coprime numbers, as int8 matrices.
3. The rows' norms bound the exact product by half the product of the moduli, so its residues determine it.

With `bits` for a row, an element is off by at most 2^-bits of the row's norm.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxref.kernels.residues.powers import power_of_two, rough_exponent

MODULI = 256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199
LONGEST_ROW = 1 << 16  # whose sum of int8 products is within 2^30
DIGIT = 22  # bits of a piece of an operand: an int32 has ten more, for its residue and the error
LIMB, LIMBS = 28, 4  # of the result: a sum of 14 int32 times limbs fits in an int64
MARGIN = 0.01  # bits left over, so that no product is near half the moduli's


class Plan(NamedTuple):
    moduli: tuple[int, ...]
    bits: tuple[float, float]  # of the two operands

    @classmethod
    def of(cls, wanted: tuple[int, int]) -> "Plan":
        """The fewest moduli that give each operand its bits. They share what is left."""
        spares = {
            MODULI[:count]: math.log2(math.prod(MODULI[:count]) / 2) - MARGIN - sum(wanted)
            for count in range(1, len(MODULI) + 1)
        }
        moduli = next(moduli for moduli, spare in spares.items() if spare >= 0)
        return cls(moduli, (wanted[0] + spares[moduli] / 2, wanted[1] + spares[moduli] / 2))


class Split(NamedTuple):
    """An operand is its whole numbers times `unit` times `size`. The two are apart so that neither overflows."""

    residues: list[Int[Array, "... rows columns"]]  # for each group of moduli
    unit: Float[Array, "*batch rows 1"]
    size: Float[Array, "*batch rows 1"]


Groups = list[tuple[int, ...]]  # of moduli. Those of a group share one batched product


def split(a: Float[Array, "*batch rows columns"], bits: float, groups: Groups) -> Split:
    """A row with one infinity keeps only that element's sign, and has an infinite size. With more, its size is NaN."""
    peak = jnp.abs(a).max(axis=-1, keepdims=True)
    # The barriers keep XLA from computing an exponent twice, which could round in two ways.
    exponent, infinite = lax.optimization_barrier(rough_exponent(peak)), jnp.isinf(peak)
    a = jnp.where(infinite, jnp.where(jnp.isinf(a), jnp.sign(a), 0), a * power_of_two(-exponent))
    squares = (a * a).sum(axis=-1, keepdims=True)
    # The sum of squares also carries a NaN, which not every device's maximum does.
    size = jnp.where(infinite, jnp.where(squares == 1, jnp.inf, jnp.nan), power_of_two(exponent) + 0 * squares)
    shift = lax.optimization_barrier(jnp.floor(bits - jnp.log2(jnp.maximum(squares, 0.25)) / 2).astype(jnp.int32))
    whole = lax.round(a * power_of_two(shift), lax.RoundingMethod.TO_NEAREST_EVEN).astype(jnp.int64)
    digits, each = _digits_of(whole, bits), functools.partial(_for_each_modulus, a.ndim)
    residues = [
        _residues_of(digits, each(group), [*map(each, zip(*map(_steps_of, group), strict=True))]) for group in groups
    ]
    return Split(residues, power_of_two(-shift), size)


def _residues_of(digits: list[Array], moduli: Any, steps: Sequence[Any]) -> Array:
    """From -128 to 127. The number over the modulus is summed in 32-bit fixed point, whose whole part overflows away.

    Each digit adds an error of at most 1/8 to the residue, which rounding removes. With `lax.rem`, XLA's time to
    compile would grow with the arrays, to most of a minute for a large block.
    """
    first, *rest = (digit * step for digit, step in zip(digits, steps, strict=False))
    return (((sum(rest, first) >> 8) * moduli + 2**23) >> 24).astype(jnp.int8)


def _digits_of(whole: Array, bits: float) -> list[Array]:
    *lower, top = (whole >> place for place in range(0, math.ceil(bits) + 1, DIGIT))
    return [*((each & (2**DIGIT - 1)).astype(jnp.int32) for each in lower), top.astype(jnp.int32)]


def _steps_of(modulus: int) -> list[int]:
    """What a unit of each digit adds to the fraction."""
    return [_centred((2 ** (32 + DIGIT * place) + modulus // 2) // modulus, 2**32) for place in range(3)]


def multiply(a: Split, b: Split, groups: Groups) -> Float[Array, "*batch a_rows b_rows"]:
    """Σ basis * sum has every residue of the product. It is taken in limbs, less the nearest multiple of the moduli."""
    # Between the barriers XLA can neither fuse nor merge the products, so those of one shape are compiled once.
    pairs = zip(*lax.optimization_barrier((a.residues, b.residues)), strict=True)
    sums = lax.optimization_barrier(
        [jnp.einsum("...mk,...nk->...mn", *pair, preferred_element_type=jnp.int32) for pair in pairs]
    )
    total = math.prod(p for group in groups for p in group)

    limbs: list = [0] * LIMBS
    for group, own in zip(groups, sums, strict=True):
        bases = [_limbs(_centred(total // p * pow(total // p, -1, p), total)) for p in group]
        for place, basis in enumerate(zip(*bases, strict=True)):
            terms = own.astype(jnp.int64) * _for_each_modulus(a.unit.ndim, basis, np.int64)
            limbs[place] += terms.sum(axis=0) if len(group) > 1 else terms
    leading = limbs[3].astype(jnp.float64) * 2.0**LIMB + limbs[2].astype(jnp.float64)
    multiple = lax.round(leading * (2 ** (2 * LIMB) / total), lax.RoundingMethod.TO_NEAREST_EVEN).astype(jnp.int64)
    limbs = [limb - multiple * own for limb, own in zip(limbs, _limbs(total), strict=True)]

    mask, middle = 2**LIMB - 1, limbs[1] + (limbs[0] >> LIMB)
    high, low = (limbs[3] << LIMB) + limbs[2] + (middle >> LIMB), (middle & mask) << LIMB | limbs[0] & mask
    whole = high.astype(jnp.float64) * 2.0 ** (2 * LIMB) + low.astype(jnp.float64)
    # Fused with a norm, XLA would read the sums twice, and overflow the registers.
    return lax.optimization_barrier(whole * a.unit * b.unit.mT * (a.size * b.size.mT))


def _for_each_modulus(axes: int, values: Sequence[int], dtype: type = np.int32) -> np.ndarray:
    """Along an axis before so many others. A lone modulus has none, since XLA does not fuse across its removal."""
    return np.array(values, dtype).reshape((-1, *[1] * axes) if len(values) > 1 else ())


def _centred(number: int, modulus: int) -> int:
    return (number + modulus // 2) % modulus - modulus // 2


def _limbs(number: int) -> list[int]:
    """Signed, with the lowest first."""
    limbs = []
    for _ in range(LIMBS):
        limbs.append(_centred(number, 2**LIMB))
        number = (number - limbs[-1]) >> LIMB
    return limbs
