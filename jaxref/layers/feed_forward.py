"""The gated feed-forward layer: down(activation(gate x) * up x)."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxref.hooks.arithmetic import Operand
from jaxref.layers.activations import ACTIVATIONS
from jaxref.layers.linear import linear
from jaxref.spec import ClampedSwiglu, FeedForward
from jaxref.weights.matrix import Weights


def feed_forward(
    spec: FeedForward, weights: Weights, x: Operand, site: str = "ffn_hidden", expert: Array | int = 0
) -> Float[Array, "*shape width"]:
    """`weights` may hold a `neuron_scale`, which multiplies each neuron on its way into the down projection."""
    gate = linear(x, weights["gate"], weights.get("gate_bias"))
    up = linear(x, weights["up"], weights.get("up_bias"))
    if isinstance(clamp := spec.activation, ClampedSwiglu):
        gate, up = jnp.minimum(gate, clamp.limit), jnp.clip(up, -clamp.limit, clamp.limit)
        hidden = gate * jax.nn.sigmoid(clamp.alpha * gate) * (up + 1)
    else:
        hidden = x.engine.tap("activated", ACTIVATIONS[clamp](gate)) * up
    if "neuron_scale" in weights:
        hidden *= weights["neuron_scale"].astype(hidden.dtype)
    return linear(x.engine.operand(site, hidden, expert), weights["down"], weights.get("down_bias"))


def with_prefix(weights: Weights, prefix: str) -> Weights:
    """The weights of one part of a block, such as "shared_", under their plain roles."""
    return {role.removeprefix(prefix): weight for role, weight in weights.items() if role.startswith(prefix)}
