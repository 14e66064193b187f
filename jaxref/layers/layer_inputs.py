"""Inputs for each layer: beside its embedding, a token brings one small vector for every block.

All are made once: (norm(P e / √width) + √dim table[token]) / √2, where e is the embedding. A block then adds
down(activation(gate x) * its own input) to the stream.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxref.layers.activations import ACTIVATIONS, Activation
from jaxref.layers.declaration import Declarations, Holds, Layer, Scope, Use, Vectors, site, weight
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import Norm

SHARED = "layer inputs"


@dataclass(frozen=True)
class LayerInputs:
    """What the embedding leaves for the blocks. It has no sites: each block shows its own input."""

    layers: int
    dim: int
    rows: int  # of the table. A token past the last reads the first
    norm: Norm

    def leave(self, embedded: Vectors, at: Scope) -> None:
        own, shape = Scope(at.weights, at.span), (*embedded.shape[:2], self.layers, self.dim)
        projected = linear(embedded, "projection", own).reshape(shape) * embedded.shape[-1] ** -0.5
        tokens = jnp.where(at.span.tokens < self.rows, at.span.tokens, 0)
        rows = at.weights["table"].look_up(tokens, embedded.dtype).reshape(shape)
        at.shared[SHARED] = (self.norm(projected, "norm", own) + rows * self.dim**0.5) * 0.5**0.5

    def declare(self, width: int) -> Declarations:
        yield weight("projection", Use.PROJECTION, outputs=self.layers * self.dim, width=width).given(sliced=True)
        yield weight("table", Use.TABLE, vocab=self.rows, channels=self.layers * self.dim).given(sliced=True)
        yield self.norm.gain("norm", self.dim)


@dataclass(frozen=True)
class GatedInput(Layer):
    dim: int
    activation: Activation

    numbered = True

    def apply(self, x: Vectors, state: None, at: Scope) -> tuple[Vectors, None]:
        assert at.layer is not None
        given: Float[Array, "batch time dim"] = lax.dynamic_index_in_dim(at.shared[SHARED], at.layer, 2, keepdims=False)
        gate = at("activated", ACTIVATIONS[self.activation](linear(x, "gate", at)))
        return linear(gate * at("given", given), "down", at), None

    def declare(self, width: int) -> Declarations:
        yield from projection("gate", self.dim, width)
        meaning = "the gate after its activation"
        yield site("activated", meaning, Holds.ACTIVATED, dim=self.dim).given(activation=self.activation)
        yield site("given", "this layer's own input", dim=self.dim).given(steps=7)  # all the way from the embedding
        yield from projection("down", width, self.dim)
