"""Rotary position embedding: pair i of a head turns by the angle position * frequency[i]."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxref.hooks.sites import Feature, Holds, Site, site
from jaxref.kernels.tiles import computed_once
from jaxref.layers.declaration import Constant, ReadConstant
from jaxref.layers.rope_scaling import Llama3Scaling, LongRopeScaling, ProportionalScaling, Scaling, TableScaling


@dataclass(frozen=True)
class Rope:
    """Rotates the first `dims` channels of a head, and multiplies them by `gain`."""

    dims: int
    base: float
    pairing: Literal["halves", "neighbours", "quarters"] = "halves"  # in the last, each half is paired by its halves
    scaling: Scaling | None = None
    gain: float = 1.0
    trailing: bool = False  # it is the last channels that turn
    long_gain: float | None = None  # in place of `gain`, in a context that is long for LongRope

    def rotate(
        self, x: Float[Array, "*shape heads dim"], angle: Float[Array, "*shape pairs"], context: Array | None = None
    ) -> Array:
        cos, sin = computed_once(jnp.stack([jnp.cos(angle), jnp.sin(angle)]))[..., None, :]
        first = x.shape[-1] - self.dims if self.trailing else 0
        turning = x[..., first : first + self.dims] * self._gain(context, x.dtype)
        if self.pairing == "halves":
            a, b = jnp.split(turning, 2, axis=-1)
            turned = jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)
        elif self.pairing == "quarters":
            a, b = jnp.unstack(turning.reshape(*turning.shape[:-1], 2, 2, -1), axis=-2)
            cos, sin = (each.reshape(*each.shape[:-1], 2, -1) for each in (cos, sin))
            turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-2).reshape(turning.shape)
        else:
            a, b = jnp.unstack(turning.reshape(*turning.shape[:-1], -1, 2), axis=-1)
            turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).reshape(turning.shape)
        return jnp.concatenate([x[..., :first], turned, x[..., first + self.dims :]], axis=-1)

    def _gain(self, context: Array | None, dtype: np.dtype) -> Array | float:
        if self.long_gain is None:
            return self.gain
        assert context is not None and self.short_context
        is_long = context.reshape(len(context), -1, 1, 1) > self.short_context
        return jnp.where(is_long, self.long_gain, jnp.asarray(self.gain, dtype))

    def frequencies(self, context: int = 0) -> np.ndarray:
        """Radians a position, one a pair. Made on the host, so that they are float64 on any device."""
        plain, scaling = self.base ** -(np.arange(0, self.dims, 2) / self.dims), self.scaling
        if isinstance(scaling, LongRopeScaling):
            scaling = TableScaling(scaling.long if context > scaling.original_context else scaling.short)
        return scaling.scaled(plain, self.base) if scaling else plain

    @property
    def short_context(self) -> int | None:
        """The longest context that takes LongRope's short factors."""
        return self.scaling.original_context if isinstance(self.scaling, LongRopeScaling) else None

    def angles(self, positions: Int[Array, "batch time"], context: Array, dtype: np.dtype, shifts: Any = 0) -> Array:
        """`context` is one for each row, or one for each position. Each pair may add its own of the `shifts`."""
        positions = positions[..., None] + shifts
        short = _angles(positions, self.frequencies(), dtype)
        if (limit := self.short_context) is None:
            return short
        is_long = context.reshape(len(context), -1, 1) > limit
        return jnp.where(is_long, _angles(positions, self.frequencies(limit + 1), dtype), short)

    def site(self) -> Site:
        angle = site("angle", "by which rope turns each pair", Holds.ANGLE, pairs=self.dims // 2)
        features = (Feature("long_rope", self.short_context, "context"),) if self.short_context else ()
        return angle.given(rope=self, features=features)

    def with_constants(self, read: ReadConstant) -> "Rope":
        """GGUF holds the divisors of the frequencies as tensors."""

        def divisors(role: str, own: tuple[float, ...]) -> tuple[float, ...]:
            stored = read(Constant(role, (len(own) or self.dims // 2,), sys.float_info.min, whole=False, held=own))
            return own if stored is None else tuple(stored.tolist())

        match self.scaling:
            case TableScaling(own):
                return replace(self, scaling=TableScaling(divisors("rope_divisors", own)))
            case LongRopeScaling(short, long, context):
                scaling = LongRopeScaling(divisors("short_divisors", short), divisors("long_divisors", long), context)
                return replace(self, scaling=scaling)
        return self

    def by_halves(self, dim: int) -> np.ndarray:
        """The channels of a head, in the order in which its pairs would be halves."""
        from_neighbours = np.r_[: self.dims : 2, 1 : self.dims : 2, self.dims : dim]
        return np.arange(dim) if self.pairing == "halves" else from_neighbours

    def common_form(self) -> "Rope":
        scaling = self.scaling
        if isinstance(scaling, Llama3Scaling):  # GGUF holds the table that it leads to
            scaling = TableScaling(tuple((replace(self, scaling=None).frequencies() / self.frequencies()).tolist()))
        if isinstance(scaling, ProportionalScaling):  # and there, a still pair is a very slow one
            scaling = TableScaling((scaling.factor,) * scaling.turning + (1e30,) * (self.dims // 2 - scaling.turning))
        return replace(self, pairing="halves", scaling=scaling)


def axes_in_runs(sections: Sequence[int]) -> tuple[int, ...]:
    """For rope on several axes, the axis of each pair. Each axis has one run of pairs, as long as its section."""
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))


def axes_in_turn(sections: Sequence[int], pairs: int) -> tuple[int, ...]:
    """The pairs go to three axes in turn. Once an axis has had its section, its turns go to the first."""
    return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))


def _angles(positions: Int[Array, "*shape #pairs"], frequencies: np.ndarray, dtype: np.dtype) -> Array:
    if dtype == jnp.float64:
        return positions.astype(dtype) * frequencies
    # In float32 that product is off by 0.004 at position 100,000. Count turns in fixed point instead, where whole turns
    # overflow away exactly.
    turns = frequencies / (2 * math.pi) % 1 * 2.0**32
    whole = positions.astype(jnp.uint32) * np.floor(turns).astype(np.uint32)
    rest = positions.astype(dtype) * (turns % 1).astype(dtype)
    return (lax.bitcast_convert_type(whole, jnp.int32).astype(dtype) + rest) * (2 * math.pi / 2.0**32)
