"""Rotary position embedding: pair i of a head turns by the angle position * frequency[i]."""

import functools
import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxref.kernels.tiles import computed_once
from jaxref.spec import (
    Block,
    GatedDelta,
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    Rope,
    TableScaling,
    YarnScaling,
)


def frequencies(rope: Rope) -> np.ndarray:
    """Radians a position, one a pair. Made on the host, so that they are float64 on any device."""
    plain = rope.base ** -(np.arange(0, rope.dims, 2) / rope.dims)
    match scaling := rope.scaling:
        case None:
            return plain
        case LinearScaling():
            return plain / scaling.factor
        case TableScaling():
            return plain / np.array(scaling.divisors)
        case Llama3Scaling():
            turns = scaling.original_context * plain / (2 * math.pi)
            low, high = scaling.low_frequency_factor, scaling.high_frequency_factor
            kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns >= low).astype(float)
        case YarnScaling():
            kept = 1 - _yarn_ramp(rope, scaling)
        case LongRopeScaling():
            raise AssertionError("for_context chooses LongRope's table before a block runs")
    return plain * kept + plain / scaling.factor * (1 - kept)


def _yarn_ramp(rope: Rope, yarn: YarnScaling) -> np.ndarray:
    """0 for pairs that turn more than beta_fast times in the original context, 1 for fewer than beta_slow."""

    def pair_that_turns(times: float) -> float:
        return rope.dims * math.log(yarn.original_context / (times * 2 * math.pi)) / (2 * math.log(rope.base))

    low, high = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
    if yarn.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.dims - 1)
    return np.clip((np.arange(rope.dims // 2) - low) / ((high - low) or 0.001), 0, 1)


def long_rope(block: Block) -> LongRopeScaling | None:
    rope = None if isinstance(block.mixer, GatedDelta) else block.mixer.rope
    return rope.scaling if rope and isinstance(rope.scaling, LongRopeScaling) else None


@functools.lru_cache(maxsize=256)
def for_context(block: Block, context: int) -> Block:
    """The block as a run of `context` tokens uses it: LongRope's table is chosen once, for the whole run."""
    if (tables := long_rope(block)) is None:
        return block
    assert not isinstance(block.mixer, GatedDelta) and block.mixer.rope
    table = TableScaling(tables.long if context > tables.original_context else tables.short)
    return replace(block, mixer=replace(block.mixer, rope=replace(block.mixer.rope, scaling=table)))


def angles(rope: Rope, positions: Int[Array, "*shape"], dtype: np.dtype) -> Float[Array, "*shape pairs"]:
    if dtype == jnp.float64:
        return positions[..., None].astype(dtype) * frequencies(rope)
    # In float32 that product is off by 0.004 at position 100,000. Count turns in fixed point instead, where whole turns
    # overflow away exactly.
    turns = frequencies(rope) / (2 * math.pi) % 1 * 2.0**32
    whole = positions[..., None].astype(jnp.uint32) * np.floor(turns).astype(np.uint32)
    rest = positions[..., None].astype(dtype) * (turns % 1).astype(dtype)
    return (lax.bitcast_convert_type(whole, jnp.int32).astype(dtype) + rest) * (2 * math.pi / 2.0**32)


def rotate(rope: Rope, x: Float[Array, "*shape heads dim"], angle: Float[Array, "*shape pairs"]) -> Array:
    cos, sin = computed_once(jnp.stack([jnp.cos(angle), jnp.sin(angle)]))[..., None, :]
    turning, still = x[..., : rope.dims] * rope.gain, x[..., rope.dims :]
    if rope.pairing == "halves":
        a, b = jnp.split(turning, 2, axis=-1)
        turned = jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)
    else:
        a, b = jnp.unstack(turning.reshape(*turning.shape[:-1], -1, 2), axis=-1)
        turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).reshape(turning.shape)
    return jnp.concatenate([turned, still], axis=-1)
