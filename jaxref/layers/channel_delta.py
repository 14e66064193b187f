"""The gated-delta layer in which each channel of the key has a decay of its own (Kimi's KDA):

    S ← diag(exp(g)) S        S ← S + k (β (v - Sᵀk))ᵀ        out = Sᵀq

g and the output's gate come from x through two matrices each, with the size of a head between them.
"""

from dataclasses import dataclass

import jax
from jax import Array
from jaxtyping import Float

from jaxref.layers.declaration import Declarations, Holds, Scope, Vectors, site
from jaxref.layers.gated_delta import GatedDelta
from jaxref.layers.linear import linear, projection
from jaxref.layers.recurring import STEP_SIZE_BIAS


@dataclass(frozen=True)
class ChannelDelta(GatedDelta):
    floor: float | None = None  # if so, g is floor * sigmoid(A step), and not -A softplus(step)

    def log_decay(self, x: Vectors, rate: Float[Array, " heads"], at: Scope) -> Float[Array, "batch time heads dim"]:
        step, rate = linear(linear(x, "step_size_down", at), "step_size", at), rate.repeat(self.key_dim)
        decay = rate * jax.nn.softplus(step) if self.floor is None else self.floor * jax.nn.sigmoid(-rate * step)
        return at("log_decay", decay, rate=rate).reshape(*x.shape[:2], -1, self.key_dim)

    def gate(self, x: Vectors, at: Scope) -> Vectors:
        return linear(linear(x, "memory_gate_down", at), "memory_gate", at)

    def declare_log_decay(self, width: int) -> Declarations:
        channels = self.value_heads * self.key_dim
        yield from projection("step_size_down", self.key_dim, width, "mixer_in")
        yield from projection("step_size", channels, self.key_dim, "decay_latent", bias=STEP_SIZE_BIAS)
        meaning = "the logarithm of what is kept of each row of the memory, head after head"
        yield site("log_decay", meaning, Holds.LOG_DECAY, channels=channels)

    def declare_gate(self, width: int) -> Declarations:
        yield from projection("memory_gate_down", self.value_dim, width, "mixer_in")
        yield from projection("memory_gate", self.value_heads * self.value_dim, self.value_dim, "gate_latent")
