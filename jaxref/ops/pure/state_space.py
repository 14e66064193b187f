"""Mamba-2's scan, and the causal convolution that comes before it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxref.kernels import convolution, state_space
from jaxref.layers.activations import ACTIVATIONS
from jaxref.ops.operands import by_heads, choice, operand, require
from jaxref.ops.pure.algorithms import recur


def mamba2_scan(
    queries: Any,
    keys: Any,
    values: Any,
    step_size: Any,
    decay_rate: Any,
    skip: Any = None,
    memory: Any = None,
    *,
    dtype: Any = np.float64,
) -> tuple[Float[Array, "batch time heads value_dim"], Float[Array, "batch heads value_dim key_dim"]]:
    """Mamba-2's scan. For each token and head:

        S ← exp(Δ A) S + (Δ x) Bᵀ        out = S C + D x

    Args:
        queries: C, [batch, time, groups, key dim]. Neighbouring heads share a group.
        keys: B, in the same shape.
        values: x, [batch, time, heads, value dim].
        step_size: Δ, [batch, time, heads], after any bias, softplus and limits.
        decay_rate: A, [heads]. It is negative: `-exp(A_log)`.
        skip: D, [heads] or [heads, value dim].
        memory: S before the first token, [batch, heads, value dim, key dim]. The default is zeros. The delta rule's
            memory has its last two axes the other way round.
        dtype: Only in `jaxref.ops.pure`: float64, which needs x64 mode, or float32.

    Returns:
        The outputs, in the shape of `values`, and the last memory.
    """
    queries, keys, values = by_heads(queries, keys, values, dtype)
    require(queries.shape == keys.shape, "queries", queries, "keys", keys, "they have one shape")
    (batch, time, heads, value_dim), (_, _, groups, key_dim) = values.shape, keys.shape
    require(heads % groups == 0, "values", values, "keys", keys, "the keys' groups divide the heads")
    step, rate = operand("step_size", step_size, dtype), operand("decay_rate", decay_rate, dtype)
    require(step.shape == (batch, time, heads), "step_size", step, "values", values, "it is [batch, time, heads]")
    require(rate.shape == (heads,), "decay_rate", rate, "values", values, "it has one number a head")
    shape = (batch, heads, value_dim, key_dim)
    memory = operand("memory", np.zeros(shape) if memory is None else memory, dtype)
    require(memory.shape == shape, "memory", memory, "keys", keys, f"it should be {shape}")
    out, last = recur(state_space.ScanInputs(queries, keys, step[..., None] * values, step * rate), memory.mT)
    if skip is not None:
        skip = operand("skip", skip, dtype)
        fits = skip.shape in ((heads,), (heads, value_dim))
        require(fits, "skip", skip, "values", values, "it is [heads] or [heads, value dim]")
        out += skip.reshape(heads, -1) * values
    return out, last.mT


def causal_conv(
    input: Any,
    weight: Any,
    bias: Any = None,
    history: Any = None,
    *,
    activation: str | None = None,
    dtype: Any = np.float64,
) -> tuple[Float[Array, "batch time channels"], Float[Array, "batch taps-1 channels"]]:
    """The short convolution of recurrent layers, in which each channel has its own taps.

    Args:
        input: [batch, time, channels].
        weight: [channels, taps]. The last tap reads the current token.
        bias: [channels].
        history: The inputs that came before, [batch, taps - 1, channels], oldest first. The default is zeros.
        activation: A name such as "silu", to apply to the outputs.
        dtype: Only in `jaxref.ops.pure`: float64, which needs x64 mode, or float32.

    Returns:
        The outputs, [batch, time, channels], and the next history.
    """
    x, taps = operand("input", input, dtype), operand("weight", weight, dtype)
    fits = x.ndim == 3 and taps.ndim == 2 and taps.size > 0 and x.shape[2] == len(taps)
    require(fits, "input", x, "weight", taps, "they are [batch, time, channels] and [channels, taps]")
    batch, time, channels = x.shape
    shape = (batch, taps.shape[1] - 1, channels)
    history = operand("history", np.zeros(shape) if history is None else history, dtype)
    require(history.shape == shape, "history", history, "weight", taps, f"it should be {shape}")
    out, history = convolution.causal_convolution(x, taps, history, jnp.full(batch, time, jnp.int32))
    if bias is not None:
        bias = operand("bias", bias, dtype)
        require(bias.shape == (channels,), "bias", bias, "weight", taps, "it has one number a channel")
        out += bias
    return out if activation is None else ACTIVATIONS[choice("activation", activation, list(ACTIVATIONS))](out), history
