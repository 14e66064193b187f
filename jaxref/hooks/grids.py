"""Rounds float64 onto the values of a narrower float, by arithmetic alone.

Casts cannot do this. Under jit XLA drops a round trip through a narrow type, `reduce_precision` flushes subnormals, and
float32 division is not correctly rounded on GPUs. One float64 +, -, * or / of float32 values, rounded here, is the
correctly rounded float32 result.
"""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxref.kernels.precision import largest, unless_on_tpu
from jaxref.kernels.residues.powers import power_of_two, rough_exponent


def _exponent(x: Array) -> Array:
    """floor(log2 |x|). It is -1023 for 0, and 1024 for what is not finite."""

    def by_comparing(x: Array) -> Array:
        size, rough = jnp.abs(x), rough_exponent(jnp.abs(x)).astype(jnp.int64)
        exact = rough + (size >= power_of_two(rough + 1)) - (size < power_of_two(rough))
        return jnp.where(jnp.isfinite(x), exact, 1024)

    return unless_on_tpu(
        lambda x: (lax.bitcast_convert_type(x, jnp.int64) >> 52 & 0x7FF) - 1023, by_comparing, jnp.asarray(x)
    )


def _power_of_two(exponent: Array) -> Array:
    """The inverse of `_exponent`."""

    def by_table(exponent: Array) -> Array:
        return jnp.where(exponent < -1022, 0, jnp.where(exponent > 1023, jnp.inf, power_of_two(exponent)))

    return unless_on_tpu(lambda e: lax.bitcast_convert_type((e + 1023) << 52, jnp.float64), by_table, exponent)


def power_of_two_below(x: Array) -> Array:
    """The largest that is at most |x|, or 0."""
    return _power_of_two(_exponent(x))


@dataclass(frozen=True)
class Grid:
    significant_bits: int
    finest_step_exponent: int
    largest: float

    def step_exponent(self, x: Array) -> Array:
        # A TPU's float64 has the range of a float32, in which the inverse of a finer step would overflow.
        finest = max(self.finest_step_exponent, -int(math.log2(largest(jnp.float64))))
        return jnp.maximum(_exponent(x) + 1 - self.significant_bits, finest)

    def in_steps(self, x: Array) -> tuple[Array, Array]:
        """x as a multiple of the spacing of its two neighbours on the grid, and that spacing."""
        exponent = self.step_exponent(x)
        return x * _power_of_two(-exponent), _power_of_two(exponent)

    def overflow(self, x: Array) -> Array:
        return jnp.where(jnp.abs(x) > self.largest, x * jnp.inf, x)

    def __call__(self, x: Array) -> Array:
        """The nearest value of the grid, halves to even."""
        steps, spacing = self.in_steps(x)
        return self.overflow(jnp.round(steps) * spacing)


float32 = Grid(24, -149, (2 - 2.0**-23) * 2.0**127)
float16 = Grid(11, -24, 65504.0)
bfloat16 = Grid(8, -133, (2 - 2.0**-7) * 2.0**127)
