"""Powers of two, with no bit cast: a TPU holds a float64 as two float32, whose bits are not a float64's."""

import jax.numpy as jnp
import numpy as np
from jax import Array

LEAST, MOST = -1022, 1023  # exponents of normal numbers
POWERS = 2.0 ** np.arange(LEAST, MOST + 1)


def power_of_two(exponent: Array) -> Array:
    return jnp.asarray(POWERS).at[exponent - LEAST].get(mode="clip", wrap_negative_indices=False)


def rough_exponent(x: Array) -> Array:
    """floor(log2 x), or within 1 of it where x is next to a power of two. Its power and the inverse are normal."""
    return jnp.floor(jnp.log2(x)).clip(LEAST, -LEAST).astype(jnp.int32)
