"""The feed-forward layer: down(activation(gate x) * up x), or without a gate, down(activation(up x))."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxref.layers.activations import ACTIVATIONS, Activation
from jaxref.layers.declaration import Declarations, Holds, Layer, Scope, Vectors, site
from jaxref.layers.linear import linear, projection
from jaxref.layers.xielu import Xielu


@dataclass(frozen=True)
class ClampedSwiglu:
    """g * sigmoid(alpha g) * (u + 1), with g at most `limit` and u within plus or minus `limit`."""

    alpha: float
    limit: float


def gated(
    gate: Array, up: Array, activation: Activation | ClampedSwiglu, at: Callable[..., Array], most: float | None = None
) -> Array:
    """The gate is at `most` so much after its activation."""
    if isinstance(clamp := activation, ClampedSwiglu):
        gate, up = jnp.minimum(gate, clamp.limit), jnp.clip(up, -clamp.limit, clamp.limit) + 1
        return at("activated", gate * jax.nn.sigmoid(clamp.alpha * gate)) * up
    gate = ACTIVATIONS[clamp](gate)
    return at("activated", gate if most is None else jnp.minimum(gate, most)) * up


def above_quantile(x: Array, deviations: float) -> Array:
    """What exceeds the mean of the last axis by so many standard deviations."""
    mean, variance = x.mean(axis=-1, keepdims=True), x.var(axis=-1, keepdims=True)
    # Where all are equal, as in padding, the root would have no slope.
    deviation = jnp.sqrt(jnp.maximum(variance, jnp.finfo(x.dtype).tiny))
    return jax.nn.relu(x - (mean + deviations * deviation))


@dataclass(frozen=True)
class FeedForward(Layer):
    hidden: int
    activation: Activation | ClampedSwiglu | Xielu = "silu"
    bias: bool = False
    gated: bool = True
    multipliers: tuple[float, float] | None = None  # on the gate before its activation, and on the result
    limit: float | None = None  # the gate is at most this, and `up` within plus or minus this
    limits_activated: bool = False  # the gate's limit comes after its activation
    cutoff: float | None = None  # only what exceeds the gates' mean by so many deviations is activated

    def apply(self, x: Vectors, state: None, at: Scope) -> tuple[Vectors, None]:
        if isinstance(self.activation, Xielu):
            hidden = at("activated", self.activation(linear(x, "up", at), at))
        elif self.gated or isinstance(self.activation, ClampedSwiglu):
            gate, up = linear(x, "gate", at), linear(x, "up", at)
            if self.multipliers:
                gate *= self.multipliers[0]
            if self.cutoff is not None:
                gate = above_quantile(gate, self.cutoff)
            if self.limit:
                gate = gate if self.limits_activated else jnp.minimum(gate, self.limit)
                up = jnp.clip(up, -self.limit, self.limit)
            hidden = gated(gate, up, self.activation, at, self.limit if self.limits_activated else None)
        else:
            hidden = at("activated", ACTIVATIONS[self.activation](linear(x, "up", at)))
        if "neuron_scale" in at.weights:  # a bake's mask
            hidden *= at.weights["neuron_scale"].astype(hidden.dtype)
        y = linear(at("hidden", hidden), "down", at)
        return y * self.multipliers[1] if self.multipliers else y, None

    def declare(self, width: int, hidden_call: str = "ffn_hidden") -> Declarations:
        # Under a cutoff, to remove one neuron would change all the others, so a bake must not take them for neurons.
        neurons = "neurons" if self.cutoff is None else "channels"
        for role in ("gate", "up") if self.gated else ("up",):
            yield from projection(role, self.hidden, width, "ffn_in", bias=self.bias, axes=(neurons, "width"))
        if isinstance(self.activation, Xielu):
            yield from self.activation.declare()
        meaning = f"the {'gate' if self.gated else 'up projection'} after its activation"
        yield site("activated", meaning, Holds.ACTIVATED, neurons=self.hidden).given(activation=self.activation)
        yield site("hidden", "what the down projection reads", neurons=self.hidden)
        yield from projection("down", width, self.hidden, hidden_call, bias=self.bias, axes=("width", neurons))
