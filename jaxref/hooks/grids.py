"""Rounds float64 onto the values of a narrower float, by arithmetic alone.

Casts cannot do this. Under jit XLA drops a round trip through a narrow type, `reduce_precision` flushes subnormals, and
float32 division is not correctly rounded on GPUs. One float64 +, -, * or / of float32 values, rounded here, is the
correctly rounded float32 result.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax


def _power_of_two(exponent: Array) -> Array:
    return lax.bitcast_convert_type((exponent + 1023) << 52, jnp.float64)


def power_of_two_below(x: Array) -> Array:
    """The largest that is at most |x|, or 0."""
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int64) & (0x7FF << 52), jnp.float64)


@dataclass(frozen=True)
class Grid:
    significant_bits: int
    finest_step_exponent: int
    largest: float

    def step_exponent(self, x: Array) -> Array:
        exponent = ((lax.bitcast_convert_type(x, jnp.int64) >> 52) & 0x7FF) - 1022
        return jnp.maximum(exponent - self.significant_bits, self.finest_step_exponent)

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
