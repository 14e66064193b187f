"""Gated activations, and a block of experts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.errors import InputError
from jaxref.kernels import product
from jaxref.kernels.dispatch import dispatch
from jaxref.kernels.watcher import unwatched
from jaxref.layers.activations import ACTIVATIONS
from jaxref.layers.feed_forward import ClampedSwiglu, gated
from jaxref.ops.operands import choice, indices, number, operand, require

CLAMPED, GPT_OSS_ALPHA, GPT_OSS_LIMIT = "clamped_swiglu", 1.702, 7.0


def gated_activation(
    gate: Any, up: Any, activation: str = "silu", *, limit: float | None = None, dtype: Any = np.float64
) -> Array:
    """A gated activation: `activation(gate) * up`.

    Args:
        gate: An array of any shape.
        up: An array of the same shape.
        activation: "silu", "gelu", "gelu_tanh", "gelu_fast", "gelu_sigmoid", "relu", "relu2" or "sigmoid". Or gpt-oss's
            "clamped_swiglu", which makes the result `g * sigmoid(1.702 g) * (u + 1)`.
        limit: For "clamped_swiglu", g is at most this, and u within plus or minus this. The default is 7.
        dtype: Only in `jaxref.ops.pure`: float64, which needs x64 mode, or float32.

    Returns:
        An array of that shape.
    """
    gate, up = operand("gate", gate, dtype), operand("up", up, dtype)
    require(gate.shape == up.shape, "gate", gate, "up", up, "they have one shape")
    return gated(gate, up, _activation(activation, limit), unwatched)


def experts(
    input: Any,
    routes: Any,
    route_weights: Any,
    gate: Any,
    up: Any,
    down: Any,
    activation: str = "silu",
    *,
    limit: float | None = None,
    dtype: Any = np.float64,
) -> Array:
    """A mixture of experts, for routes that are already chosen. For each token x:

        out = Σ over its routes e of route_weight down[e] (activation(gate[e] x) * up[e] x)

    Args:
        input: [..., width].
        routes: Each token's experts, [..., chosen]. A route of -1 adds nothing.
        route_weights: Their weights, [..., chosen].
        gate: [experts, hidden, width].
        up: [experts, hidden, width].
        down: [experts, width, hidden].
        activation: As in `gated_activation`.
        limit: As in `gated_activation`.
        dtype: Only in `jaxref.ops.pure`: float64, which needs x64 mode, or float32.

    Returns:
        The output, [..., width].
    """
    x, shares = operand("input", input, dtype), operand("route_weights", route_weights, dtype)
    gate, up, down = operand("gate", gate, dtype), operand("up", up, dtype), operand("down", down, dtype)
    fits = gate.ndim == 3 and gate.size > 0 < x.size and gate.shape[2:] == x.shape[-1:]
    require(fits, "gate", gate, "input", x, "it is [experts, hidden, width], and neither is empty")
    require(up.shape == gate.shape, "up", up, "gate", gate, "they have one shape")
    require(down.shape == gate.mT.shape, "down", down, "gate", gate, "it is [experts, width, hidden]")
    routes = indices("routes", routes, range(-1, len(gate)))
    fits = routes.ndim == x.ndim and routes.size > 0 and routes.shape[:-1] == x.shape[:-1]
    require(fits, "routes", routes, "input", x, "each token has a row of them")
    require(shares.shape == routes.shape, "route_weights", shares, "routes", routes, "they have one shape")
    return _experts(x, routes.astype(jnp.int32), shares, (gate, up, down), _activation(activation, limit))


@jax.jit(static_argnames="activation")
def _experts(x: Array, routes: Array, shares: Array, stacks: tuple[Array, ...], activation: Any) -> Array:
    def expert(rows: Array, own: tuple[Array, ...]) -> Array:
        gate, up, down = own
        return product.plain(gated(product.plain(rows, gate), product.plain(rows, up), activation, unwatched), down)

    outputs = dispatch(expert, x.reshape(1, -1, x.shape[-1]), stacks, routes.reshape(1, -1, routes.shape[-1]))
    # Under jit a route's range cannot be checked, so an expert that does not exist gives NaN.
    shares = jnp.where((routes >= -1) & (routes < len(stacks[0])), shares, jnp.nan)
    return (shares[..., None] * outputs.reshape(*routes.shape, -1)).sum(axis=-2)


def _activation(name: str, limit: float | None) -> Any:
    if choice("activation", name, (*ACTIVATIONS, CLAMPED)) == CLAMPED:
        return ClampedSwiglu(GPT_OSS_ALPHA, GPT_OSS_LIMIT if limit is None else number("limit", limit, least=0))
    if limit is not None:
        raise InputError(f"limit is an option of {CLAMPED}, not of {name}")
    return name
