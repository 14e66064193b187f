"""The gated-delta layer: projections and a short convolution around the delta rule."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float

from jaxref.kernels.delta_rule import DeltaInputs
from jaxref.kernels.recurrence import recall
from jaxref.layers.activations import ACTIVATIONS, Activation
from jaxref.layers.declaration import Declarations, Holds, Layer, Scope, Use, Vectors, site, weight
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import BLOCKS_NORM, Norm, l2_norm
from jaxref.layers.recurring import STEP_SIZE_BIAS, Ring, convolution, convolve, decay_rate, recalling


class DeltaState(struct.PyTreeNode):
    memory: Float[Array, "batch value_heads key_dim value_dim"]  # `Reference.memory` gives its transpose
    ring: Ring


@dataclass(frozen=True)
class GatedDelta(Layer):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    activation: Activation = "silu"
    gate_activation: Activation = "silu"
    head_order: Literal["grouped", "tiled"] = "grouped"  # as in Attention, for value heads
    log_decay_rate: bool = True  # the checkpoint holds log A; otherwise -A
    norm: Norm = BLOCKS_NORM
    apart: bool = False  # queries, keys and values each have a matrix of their own
    most_beta: float = 1.0  # above 1, a token can turn the sign of what its key recalls

    keeps = "delta"

    @property
    def inputs(self) -> dict[str, int]:
        """The rows of each matrix that feeds the convolution."""
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        return {"query": keys, "key": keys, "value": values} if self.apart else {"query_key_value": 2 * keys + values}

    @property
    def channels(self) -> int:
        return sum(self.inputs.values())

    def apply(self, x: Vectors, state: DeltaState, at: Scope) -> tuple[Vectors, DeltaState]:
        projected = jnp.concatenate([linear(x, role, at) for role in self.inputs], axis=-1)
        convolved, ring = convolve(projected, state.ring, at)
        mixed = ACTIVATIONS[self.activation](convolved)
        queries, keys, values = jnp.split(mixed, np.array([1, 2]) * self.key_heads * self.key_dim, axis=-1)
        queries = at("query", l2_norm(queries.reshape(*x.shape[:2], -1, self.key_dim)))
        keys = at("key", l2_norm(keys.reshape(queries.shape)))
        values = at("value", values.reshape(*x.shape[:2], -1, self.value_dim))

        rate = at.weights["decay_rate"].astype(x.dtype)
        log_decay = self.log_decay(x, -jnp.exp(rate) if self.log_decay_rate else rate, at)
        beta = at("beta", self.most_beta * jax.nn.sigmoid(linear(x, "beta", at)))
        gates = (jnp.where(jnp.expand_dims(at.span.valid, range(2, gate.ndim)), gate, 0) for gate in (log_decay, beta))
        inputs = DeltaInputs(self._shared(queries) * self.key_dim**-0.5, self._shared(keys), values, *gates)
        recalled, memory = recall(inputs, state.memory, at)

        heads = Norm(self.norm.epsilon)(at("recalled", recalled, inputs=inputs), "memory_norm", at)
        heads *= ACTIVATIONS[self.gate_activation](self.gate(x, at)).reshape(heads.shape)
        return linear(at("heads", heads).reshape(*x.shape[:2], -1), "memory_output", at), DeltaState(memory, ring)

    def log_decay(self, x: Vectors, rate: Float[Array, " heads"], at: Scope) -> Float[Array, "batch time heads *dim"]:
        return at("log_decay", rate * jax.nn.softplus(linear(x, "step_size", at)), rate=rate)

    def gate(self, x: Vectors, at: Scope) -> Vectors:
        return linear(x, "memory_gate", at)

    def _shared(self, x: Float[Array, "batch time key_heads dim"]) -> Float[Array, "batch time value_heads dim"]:
        ratio = self.value_heads // self.key_heads
        return jnp.repeat(x, ratio, axis=2) if self.head_order == "grouped" else jnp.tile(x, (1, 1, ratio, 1))

    def declare(self, width: int) -> Declarations:
        heads, dim = self.value_heads, self.value_dim
        parts = ("query", keys := self.key_heads * self.key_dim), ("key", keys), ("value", heads * dim)
        for role, rows in self.inputs.items():
            yield from projection(
                role, rows, width, "mixer_in", heads=self.key_heads, parts=() if self.apart else parts
            )
        yield from convolution(self.channels, self.taps, parts=parts)
        yield site("query", "after its norm, before the scale", heads=self.key_heads, dim=self.key_dim)
        yield site("key", "after its norm", heads=self.key_heads, dim=self.key_dim)
        yield site("value", "what is written to the memory", heads=heads, dim=dim)
        yield decay_rate(heads, as_log=self.log_decay_rate)
        yield from self.declare_log_decay(width)
        yield from projection("beta", heads, width, "mixer_in")
        yield site("beta", "how strongly a token writes", heads=heads)
        yield from recalling(heads, self.key_dim, dim)
        yield weight("memory_norm", Use.GAIN, channels=dim)  # never stored less one, even where the other gains are
        yield from self.norm.declare("memory_norm", None, heads=heads)
        yield from self.declare_gate(width)
        yield site("heads", "what the output projection reads", heads=heads, dim=dim)
        yield from projection("memory_output", width, heads * dim, "mixer_out")

    def declare_log_decay(self, width: int) -> Declarations:
        heads = self.value_heads
        yield from projection("step_size", heads, width, "mixer_in", bias=STEP_SIZE_BIAS)
        yield site("log_decay", "the logarithm of what is kept of the memory", Holds.LOG_DECAY, heads=heads)

    def declare_gate(self, width: int) -> Declarations:
        return projection("memory_gate", self.value_heads * self.value_dim, width, "mixer_in")

    def init_state(self, zeros: Callable[..., Array], width: int, capacity: int) -> DeltaState:
        return DeltaState(zeros(self.value_heads, self.key_dim, self.value_dim), zeros(self.taps - 1, self.channels))

    def in_common_form(self, role: str, values: np.ndarray) -> np.ndarray:
        if role == "decay_rate" and self.log_decay_rate:
            values = -np.exp(values)
        if self.head_order == "grouped":
            return values
        heads = np.arange(self.value_heads).reshape(-1, self.key_heads).T.ravel()
        channels = (heads[:, None] * self.value_dim + np.arange(self.value_dim)).ravel()
        match role:
            case "query_key_value" | "convolution":
                return values[np.r_[: self.channels - len(channels), self.channels - len(channels) + channels]]
            case "decay_rate" | "step_size" | "step_size_bias" | "beta":
                return values[heads]
            case "memory_gate":
                return values[channels]
            case "memory_output":
                return values[:, channels]
        return values

    def common_form(self) -> "GatedDelta":
        return replace(self, head_order="grouped", log_decay_rate=False)
