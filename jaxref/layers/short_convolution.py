"""The gated short convolution: y = W (c * convolution(b * v)), where b, c and v are projections of x."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxref.layers.declaration import Declarations, Layer, Scope, Vectors, site
from jaxref.layers.linear import linear, projection
from jaxref.layers.recurring import Ring, convolution, convolve


class ConvolutionState(struct.PyTreeNode):
    ring: Ring


@dataclass(frozen=True)
class ShortConvolution(Layer):
    taps: int
    bias: bool = False

    keeps = "convolution"

    def apply(self, x: Vectors, state: ConvolutionState, at: Scope) -> tuple[Vectors, ConvolutionState]:
        input_gate, output_gate, values = jnp.split(linear(x, "input", at), 3, axis=-1)
        convolved, ring = convolve(at("gated", input_gate * values), state.ring, at)
        return linear(at("hidden", output_gate * convolved), "output", at), ConvolutionState(ring)

    def declare(self, width: int) -> Declarations:
        parts = ("input_gate", width), ("output_gate", width), ("value", width)
        yield from projection("input", 3 * width, width, "mixer_in", bias=self.bias, parts=parts)
        yield site("gated", "what the convolution reads", channels=width).given(steps=1)
        yield from convolution(width, self.taps, bias=self.bias)
        yield site("hidden", "what the output projection reads", channels=width)
        yield from projection("output", width, width, "mixer_out", bias=self.bias)

    def init_state(self, zeros: Callable[..., Array], width: int, capacity: int) -> ConvolutionState:
        return ConvolutionState(zeros(self.taps - 1, width))
