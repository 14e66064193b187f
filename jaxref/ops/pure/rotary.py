"""Rotary position embedding."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.boundary.tokens import positive
from jaxref.errors import InputError
from jaxref.layers.rope import Rope
from jaxref.ops.operands import broadcasts, choice, indices, number, operand, require


def rope(
    input: Any,
    positions: Any = None,
    *,
    base: float = 10000.0,
    dims: int | None = None,
    pairing: Literal["halves", "neighbours"] = "halves",
    frequencies: Any = None,
    dtype: Any = np.float64,
) -> Array:
    """Rotary position embedding. Pair i of a head's channels turns by the angle `position * base^(-2i / dims)`.

    Args:
        input: [batch, time, heads, dim].
        positions: [time] or [batch, time]. By default they count from 0.
        base: The base of the frequencies, which configs call `rope_theta`.
        dims: How many of each head's first channels turn. The default is all.
        pairing: With "halves", pair i is the channels i and i + dims / 2. With "neighbours", it is 2i and 2i + 1.
        frequencies: [dims / 2]: each pair's radians a position, in place of the powers of the base.
        dtype: Only in `jaxref.ops.pure`: float64, which needs x64 mode, or float32.

    Returns:
        An array in the shape of `input`.
    """
    x = operand("input", input, dtype)
    if x.ndim != 4:
        raise InputError(f"input has the shape {x.shape}, but rope needs [batch, time, heads, dim]")
    dims = x.shape[-1] if dims is None else positive("dims", dims)
    if dims % 2 or not 0 < dims <= x.shape[-1]:
        raise InputError(f"dims must be even, and at most the head's {x.shape[-1]} channels, not {dims}")
    if number("base", base) <= 0:
        raise InputError(f"base must be a positive number, not {base!r}")
    turning = Rope(dims, base, choice("pairing", pairing, ("halves", "neighbours")))
    positions = indices("positions", np.arange(x.shape[1]) if positions is None else positions)
    require(broadcasts(positions, x.shape[:2]), "positions", positions, "input", x, "they are [time] or [batch, time]")
    frequencies = operand("frequencies", turning.frequencies() if frequencies is None else frequencies, dtype)
    require(frequencies.shape == (dims // 2,), "frequencies", frequencies, "input", x, f"there are {dims // 2} pairs")
    angles = jnp.broadcast_to(positions, x.shape[:2])[..., None].astype(x.dtype) * frequencies[None, None]
    return turning.rotate(x, angles)
