"""Mamba-2: a short convolution, a selective state space and a gated norm. For each head, with Δ its step size:

    S ← exp(ΔA) S + k (Δv)ᵀ        y = Sᵀq + D v

The paper calls the query C, the key B and the value x.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxref.kernels.recurrence import Memory, recall
from jaxref.kernels.state_space import ScanInputs
from jaxref.layers.activations import ACTIVATIONS, Activation
from jaxref.layers.declaration import Declarations, Holds, Initial, Layer, Scope, Use, Vectors, site, weight
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import Norm
from jaxref.layers.recurring import STEP_SIZE_BIAS, Ring, convolution, convolve, decay_rate, recalling

ANY_STEP = (0.0, math.inf)
ENGINES_CHUNK = 256  # the most tokens over which engines sum the log decay


class MambaState(struct.PyTreeNode):
    memory: Memory  # `Reference.memory` gives its transpose, as transformers holds it
    ring: Ring


@dataclass(frozen=True)
class Mamba(Layer):
    heads: int
    groups: int  # of neighbouring heads, which share a query and a key, and are normed together
    key_dim: int
    value_dim: int
    taps: int
    norm: Norm | None
    activation: Activation = "silu"
    norm_before_gate: bool = False
    step_limits: tuple[float, float] = ANY_STEP
    input_bias: bool = False
    convolution_bias: bool = True
    output_bias: bool = False
    multipliers: tuple[float, ...] | None = None  # on the projected gate, values, keys, queries and step sizes
    log_decay_rate: bool = True  # the checkpoint holds log(-A); otherwise A

    keeps = "mamba"

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of the gate, the values, the keys, the queries and the step sizes."""
        inner, shared = self.heads * self.value_dim, self.groups * self.key_dim
        return inner, inner, shared, shared, self.heads

    @property
    def channels(self) -> int:
        return sum(self.sizes[1:4])

    def apply(self, x: Vectors, state: MambaState, at: Scope) -> tuple[Vectors, MambaState]:
        def split(y: Array, count: int) -> Array:
            return y.reshape(*x.shape[:2], count, -1)

        projected, inner = linear(x, "input", at), self.sizes[0]
        if self.multipliers:
            projected = at("multiplied", projected * np.repeat(self.multipliers, self.sizes).astype(x.dtype))
        gate, unmixed, step = jnp.split(projected, [inner, inner + self.channels], axis=-1)
        convolved, ring = convolve(unmixed, state.ring, at)
        values, keys, queries = jnp.split(ACTIVATIONS[self.activation](convolved), np.cumsum(self.sizes[1:3]), axis=-1)
        queries, keys = at("query", split(queries, self.groups)), at("key", split(keys, self.groups))
        values = at("value", split(values, self.heads))

        step = jax.nn.softplus(at("raw_step", step + at.weights["step_size_bias"].astype(x.dtype)))
        step = at("step_size", step if self.step_limits == ANY_STEP else jnp.clip(step, *self.step_limits))
        rate = at.weights["decay_rate"].astype(x.dtype)
        rate = -jnp.exp(rate) if self.log_decay_rate else rate
        log_decay = at("log_decay", step * rate, rate=rate)
        step, log_decay = (jnp.where(at.span.valid[..., None], each, 0) for each in (step, log_decay))
        inputs = ScanInputs(queries, keys, step[..., None] * values, log_decay)
        recalled, memory = recall(inputs, state.memory, at)
        y = at("recalled", recalled, inputs=inputs) + at.weights["skip"].astype(x.dtype)[:, None] * values

        y = self._gated(split(y, self.groups), split(jax.nn.silu(gate), self.groups), at)
        return linear(at("heads", split(y, self.heads)).reshape(gate.shape), "output", at), MambaState(memory, ring)

    def _gated(self, y: Array, gate: Array, at: Scope) -> Array:
        if self.norm is None:
            return y * gate
        if self.norm_before_gate:
            return self.norm(y, "memory_norm", at) * gate
        return self.norm(y * gate, "memory_norm", at)

    def declare(self, width: int) -> Declarations:
        heads, groups, dim = self.heads, self.groups, self.value_dim
        parts = tuple(zip(("gate", "value", "key", "query", "step"), self.sizes, strict=True))
        yield from projection("input", sum(self.sizes), width, "mixer_in", bias=self.input_bias, parts=parts)
        if self.multipliers:
            yield site("multiplied", "the projection, times its multipliers", rows=sum(self.sizes)).given(steps=2)
        yield from convolution(self.channels, self.taps, bias=self.convolution_bias, parts=parts[1:4])
        yield site("query", "C, which reads the memory", groups=groups, dim=self.key_dim)
        yield site("key", "B, which says where the value is written", groups=groups, dim=self.key_dim)
        yield site("value", "x, before the step size multiplies it", heads=heads, dim=dim)
        yield weight("step_size_bias", Use.BIAS, STEP_SIZE_BIAS, heads=heads)
        yield site("raw_step", "the step size before its softplus", heads=heads).given(steps=1)
        yield site("step_size", "Δ, after any limits", heads=heads).given(steps=1)
        yield decay_rate(heads, as_log=self.log_decay_rate)
        meaning = "the logarithm of what is kept of the memory"
        yield site("log_decay", meaning, Holds.LOG_DECAY, heads=heads).given(summed_over=ENGINES_CHUNK)
        yield from recalling(heads, self.key_dim, dim)
        yield weight("skip", Use.OTHER, Initial(1.0), heads=heads)
        if self.norm:
            yield from self.norm.declare("memory_norm", heads * dim, groups=groups)
        yield site("heads", "what the output projection reads", heads=heads, dim=dim)
        # Mamba's fused kernels read this matrix themselves, so PEFT refuses an adapter for it.
        yield from projection("output", width, heads * dim, "mixer_out", bias=self.output_bias, trained=False)

    def init_state(self, zeros: Callable[..., Array], width: int, capacity: int) -> MambaState:
        return MambaState(zeros(self.heads, self.key_dim, self.value_dim), zeros(self.taps - 1, self.channels))

    def in_common_form(self, role: str, values: np.ndarray) -> np.ndarray:
        return -np.exp(values) if role == "decay_rate" and self.log_decay_rate else values

    def common_form(self) -> "Mamba":
        return replace(self, log_decay_rate=False)
