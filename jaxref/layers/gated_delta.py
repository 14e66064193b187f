"""The gated-delta layer: projections and a short convolution around the delta rule."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxref.hooks.arithmetic import Engine
from jaxref.kernels import delta_rule
from jaxref.kernels.convolution import causal_convolution
from jaxref.layers.activations import ACTIVATIONS
from jaxref.layers.linear import linear
from jaxref.layers.norm import l2_norm, rms_norm
from jaxref.spec import GatedDelta, Norm
from jaxref.state import DeltaState, Span
from jaxref.weights.matrix import Weights


def gated_delta(
    spec: GatedDelta,
    norm: Norm,
    weights: Weights,
    state: DeltaState,
    x: Float[Array, "batch time width"],
    span: Span,
    engine: Engine,
) -> tuple[Float[Array, "batch time width"], DeltaState]:
    batch, time, _ = x.shape
    mixer_in = engine.operand("mixer_in", x)

    projected = linear(mixer_in, weights["query_key_value"])
    convolved, ring = causal_convolution(projected, weights["convolution"], state.ring, span.lengths)
    convolved = engine.tap("convolved", convolved, projected, weights["convolution"])
    key_width = spec.key_heads * spec.key_dim
    queries, keys, values = jnp.split(ACTIVATIONS[spec.activation](convolved), [key_width, 2 * key_width], axis=-1)
    queries, keys = (_for_value_heads(spec, l2_norm(y.reshape(batch, time, -1, spec.key_dim))) for y in (queries, keys))

    rate = weights["decay_rate"].astype(x.dtype)
    step_size = jax.nn.softplus(linear(mixer_in, weights["step_size"], weights["step_size_bias"]))
    log_decay = engine.tap("log_decay", (-jnp.exp(rate) if spec.log_decay_rate else rate) * step_size)
    beta = jax.nn.sigmoid(linear(mixer_in, weights["beta"]))

    inputs = delta_rule.DeltaInputs(
        queries * spec.key_dim**-0.5,
        keys,
        values.reshape(batch, time, spec.value_heads, spec.value_dim),
        jnp.where(span.valid[..., None], log_decay, 0),
        jnp.where(span.valid[..., None], beta, 0),
    )
    if time == 1 or engine.rounds_memory:
        mixed, memory = delta_rule.by_token(inputs, state.memory, engine.stored_memory)
    else:
        mixed, memory = delta_rule.by_chunk(inputs, state.memory)

    # This gain is never stored less one, even where the block's other gains are.
    mixed = rms_norm(Norm(norm.epsilon), engine.tap("recalled", mixed), weights["memory_norm"]).reshape(batch, time, -1)
    mixed *= ACTIVATIONS[spec.gate_activation](linear(mixer_in, weights["memory_gate"]))
    return linear(engine.operand("mixer_out", mixed), weights["memory_output"]), DeltaState(memory, ring)


def _for_value_heads(spec: GatedDelta, x: Float[Array, "batch time key_heads dim"]) -> Array:
    ratio = spec.value_heads // spec.key_heads
    return jnp.repeat(x, ratio, axis=2) if spec.head_order == "grouped" else jnp.tile(x, (1, 1, ratio, 1))
