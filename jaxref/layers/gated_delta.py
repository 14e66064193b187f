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

from jaxref.kernels import delta_rule
from jaxref.kernels.convolution import causal_convolution
from jaxref.kernels.delta_rule import DeltaInputs, Memory
from jaxref.layers.activations import ACTIVATIONS, Activation
from jaxref.layers.declaration import Declarations, Holds, Layer, Scope, Use, Vectors, Weight, later, site
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import BLOCKS_NORM, Norm, l2_norm


class DeltaState(struct.PyTreeNode):
    memory: Float[Array, "batch value_heads key_dim value_dim"]  # `Reference.memory` gives its transpose
    ring: Float[Array, "batch taps-1 channels"]  # the convolution's last inputs, oldest first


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
    norm: Norm = later(BLOCKS_NORM)

    keeps = "delta"

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def apply(self, x: Vectors, state: DeltaState, at: Scope) -> tuple[Vectors, DeltaState]:
        projected, taps = linear(x, "query_key_value", at), at.weights["convolution"]
        convolved, ring = causal_convolution(projected, taps, state.ring, at.span.lengths)
        mixed = ACTIVATIONS[self.activation](at("convolved", convolved, inputs=projected, taps=taps))
        queries, keys, values = jnp.split(mixed, np.array([1, 2]) * self.key_heads * self.key_dim, axis=-1)
        queries = at("query", l2_norm(queries.reshape(*x.shape[:2], -1, self.key_dim)))
        keys = at("key", l2_norm(keys.reshape(queries.shape)))
        values = at("value", values.reshape(*x.shape[:2], -1, self.value_dim))

        rate = at.weights["decay_rate"].astype(x.dtype)
        rate = -jnp.exp(rate) if self.log_decay_rate else rate
        log_decay = at("log_decay", rate * jax.nn.softplus(linear(x, "step_size", at)))
        beta = at("beta", jax.nn.sigmoid(linear(x, "beta", at)))
        gates = (jnp.where(at.span.valid[..., None], gate, 0) for gate in (log_decay, beta))
        inputs = DeltaInputs(self._shared(queries) * self.key_dim**-0.5, self._shared(keys), values, *gates)
        recalled, memory = _recall(inputs, state.memory, at)

        heads = Norm(self.norm.epsilon)(at("recalled", recalled), "memory_norm", at)
        heads *= ACTIVATIONS[self.gate_activation](linear(x, "memory_gate", at)).reshape(heads.shape)
        return linear(at("heads", heads).reshape(*x.shape[:2], -1), "memory_output", at), DeltaState(memory, ring)

    def _shared(self, x: Float[Array, "batch time key_heads dim"]) -> Float[Array, "batch time value_heads dim"]:
        ratio = self.value_heads // self.key_heads
        return jnp.repeat(x, ratio, axis=2) if self.head_order == "grouped" else jnp.tile(x, (1, 1, ratio, 1))

    def declare(self, width: int) -> Declarations:
        heads, dim = self.value_heads, self.value_dim
        yield from projection("query_key_value", self.channels, width, "mixer_in")
        yield Weight("convolution", (self.channels, self.taps))
        yield site("convolved", "before its activation", Holds.CONVOLVED, error=1.5, channels=self.channels)
        yield site("query", "after its norm, before the scale", heads=self.key_heads, dim=self.key_dim)
        yield site("key", "after its norm", heads=self.key_heads, dim=self.key_dim)
        yield site("value", "what is written to the memory", heads=heads, dim=dim)
        yield Weight("decay_rate", (heads,))
        yield from projection("step_size", heads, width, "mixer_in", bias=True)
        yield site("log_decay", "the logarithm of what is kept of the memory", Holds.LOG_DECAY, error=0.0, heads=heads)
        yield from projection("beta", heads, width, "mixer_in")
        yield site("beta", "how strongly a token writes", heads=heads)
        yield site(
            "memory", "as the next token finds it", Holds.MEMORY, heads=heads, key_dim=self.key_dim, value_dim=dim
        )
        yield site("recalled", "what the query reads from the memory", error=1.3, heads=heads, dim=dim)
        yield Weight("memory_norm", (dim,), Use.GAIN)  # never stored less one, even where the block's other gains are
        yield from self.norm.declare("memory_norm", None, heads=heads)
        yield from projection("memory_gate", heads * dim, width, "mixer_in")
        yield site("heads", "what the output projection reads", heads=heads, dim=dim)
        yield from projection("memory_output", width, heads * dim, "mixer_out")

    def init_state(self, zeros: Callable[..., Array], width: int, capacity: int) -> DeltaState:
        return DeltaState(zeros(self.value_heads, self.key_dim, self.value_dim), zeros(self.taps - 1, self.channels))

    def in_common_form(self, role: str, values: np.ndarray) -> np.ndarray:
        if role == "decay_rate" and self.log_decay_rate:
            values = -np.exp(values)
        heads = np.arange(self.value_heads)
        heads = heads if self.head_order == "grouped" else heads.reshape(-1, self.key_heads).T.ravel()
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


def _recall(inputs: DeltaInputs, memory: Memory, at: Scope) -> tuple[Array, Memory]:
    """Only the rule as written has the memory after each token."""
    if inputs.beta.shape[1] > 1 and not at.watched("memory"):
        return delta_rule.by_chunk(inputs, memory)
    recalled, last, memories = delta_rule.by_token(inputs, memory, lambda memory, _: at.by_tile("memory", memory))
    if not at.whole.watched("memory"):
        return recalled, last

    def carried_on(before: Array, after: Array) -> Array:
        """An element that a hook changed takes its new value. The rest follow from the rule, and from such changes."""

        def store(memory: Memory, index: Array) -> Memory:
            old, new = before[:, index], after[:, index]
            # Where nothing changed, new - old is 0, but it carries the gradient with respect to the site.
            return jnp.where(
                (new != old) & at.span.valid[:, index, None, None, None],
                new,
                at.by_tile("memory", memory) + (new - old) * (new == old),
            )

        return delta_rule.by_token(inputs, memory, store)[2]

    memories = at.whole("memory", memories, carried_on=carried_on)
    return delta_rule.step(jnp.concatenate([memory[:, None], memories[:, :-1]], axis=1), inputs)[1], memories[:, -1]
