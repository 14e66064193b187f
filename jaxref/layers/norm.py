"""Normalisations."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxref.layers.declaration import Declarations, Holds, Initial, Scope, Use, Weight, site, weight


@dataclass(frozen=True)
class Norm:
    """The RMS norm: x / sqrt(mean(x²) + ε) * (offset + weight), over the last axis."""

    epsilon: float
    offset: float = 0.0
    gains: Literal["after", "before"] | None = "after"  # on which side of the division, if it has any

    def __call__(self, x: Array, role: str, at: Scope) -> Array:
        if self.gains == "before":
            x *= self.offset + at.weights[role].astype(x.dtype)
        y = rms_norm(x, self.epsilon, lambda variance: at(f"{role}.variance", variance, inputs=x))
        if role not in at.weights or self.gains == "before":
            return y
        return y * (self.offset + at.weights[role].astype(x.dtype)).reshape(-1, x.shape[-1])

    def declare(self, role: str, size: int | None, *, trained: bool = False, **axes: int) -> Declarations:
        """`size` is the gain's, if it has one. `axes` are those of the vectors that are normed apart."""
        if size and self.gains:
            yield self.gain(role, size).given(trained=trained)
        yield site(f"{role}.variance", "a norm's mean square", Holds.VARIANCE, **axes).given(epsilon=self.epsilon)

    def gain(self, role: str, size: int) -> Weight:
        return weight(role, Use.GAIN, Initial(1 - self.offset), channels=size).given(offset=self.offset)


@dataclass(frozen=True)
class LayerNorm(Norm):
    """The RMS norm of x - mean(x), plus a bias."""

    bias: bool = True

    def __call__(self, x: Array, role: str, at: Scope) -> Array:
        y = super().__call__(x - x.mean(axis=-1, keepdims=True), role, at)
        if (bias := at.weights.get(f"{role}_bias")) is None:
            return y
        return y + bias.astype(y.dtype).reshape(-1, y.shape[-1])

    def declare(self, role: str, size: int | None, *, trained: bool = False, **axes: int) -> Declarations:
        yield from super().declare(role, size, trained=trained, **axes)
        if size and self.bias:
            yield weight(f"{role}_bias", Use.BIAS, channels=size)


BLOCKS_NORM = Norm(math.inf)  # stands for the norm of whichever block the layer is in


def rms_norm(x: Array, epsilon: float, watch: Callable[[Array], Array] = lambda variance: variance) -> Array:
    variance = watch(jnp.mean(x * x, axis=-1))  # a planted fault may give each channel one of its own
    return x * lax.rsqrt((variance if variance.ndim == x.ndim else variance[..., None]) + epsilon)


def l2_norm(x: Array, epsilon: float = 1e-6) -> Array:
    """x / sqrt(sum(x²) + ε). The epsilon is under the root: x / max(|x|, ε) is another function."""
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + epsilon)
