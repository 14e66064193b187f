"""The feed-forward layer: down(activation(gate x) * up x), or without a gate, down(activation(up x))."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxref.layers.activations import ACTIVATIONS, Activation
from jaxref.layers.declaration import Declarations, Holds, Layer, Scope, Vectors, site
from jaxref.layers.linear import linear, projection


@dataclass(frozen=True)
class ClampedSwiglu:
    """g * sigmoid(alpha g) * (u + 1), with g at most `limit` and u within plus or minus `limit`."""

    alpha: float
    limit: float


def gated(gate: Array, up: Array, activation: Activation | ClampedSwiglu, at: Callable[..., Array]) -> Array:
    if isinstance(clamp := activation, ClampedSwiglu):
        gate, up = jnp.minimum(gate, clamp.limit), jnp.clip(up, -clamp.limit, clamp.limit) + 1
        return at("activated", gate * jax.nn.sigmoid(clamp.alpha * gate)) * up
    return at("activated", ACTIVATIONS[clamp](gate)) * up


@dataclass(frozen=True)
class FeedForward(Layer):
    hidden: int
    activation: Activation | ClampedSwiglu = "silu"
    bias: bool = False
    gated: bool = True
    multipliers: tuple[float, float] | None = None  # on the gate before its activation, and on the result
    limit: float | None = None  # the gate is at most this, and `up` within plus or minus this

    def apply(self, x: Vectors, state: None, at: Scope) -> tuple[Vectors, None]:
        if self.gated or isinstance(self.activation, ClampedSwiglu):
            gate, up = linear(x, "gate", at), linear(x, "up", at)
            if self.multipliers:
                gate *= self.multipliers[0]
            if self.limit:
                gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
            hidden = gated(gate, up, self.activation, at)
        else:
            hidden = at("activated", ACTIVATIONS[self.activation](linear(x, "up", at)))
        if "neuron_scale" in at.weights:  # a bake's mask
            hidden *= at.weights["neuron_scale"].astype(hidden.dtype)
        y = linear(at("hidden", hidden), "down", at)
        return y * self.multipliers[1] if self.multipliers else y, None

    def declare(self, width: int, hidden_call: str = "ffn_hidden") -> Declarations:
        for role in ("gate", "up") if self.gated else ("up",):
            yield from projection(role, self.hidden, width, "ffn_in", bias=self.bias, axes=("neurons", "width"))
        meaning = f"the {'gate' if self.gated else 'up projection'} after its activation"
        yield site("activated", meaning, Holds.ACTIVATED, neurons=self.hidden).given(activation=self.activation)
        yield site("hidden", "what the down projection reads", neurons=self.hidden)
        yield from projection("down", width, self.hidden, hidden_call, bias=self.bias, axes=("width", "neurons"))
