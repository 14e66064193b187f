"""The ways in which a block or the head can be made wrong on purpose. Most are data, so trying one compiles nothing."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxref.diagnosis.noise import POINTS
from jaxref.hooks import grids
from jaxref.hooks.arithmetic import Engine
from jaxref.kernels.convolution import causal_convolution
from jaxref.layers.rope import frequencies
from jaxref.spec import Attention, Block, GatedDelta, Head
from jaxref.weights.matrix import Weights

NEVER = 1 << 30  # a position, or a window, that no run reaches
FORGETTING = -100.0  # a log decay that leaves nothing of a memory


class Tweaks(struct.PyTreeNode):
    """Each field that is not None takes the place of the spec's own. `Tweaks.none` changes nothing."""

    spec: Any = struct.field(pytree_node=False)  # a Block or a Head, for the changes that need a new program
    epsilon: float
    vectors: dict[str, np.ndarray]  # for each gain, bias or sink: a factor, and then a term
    softcap: float | None = None
    scale: float | None = None
    window: int | None = None
    frequencies: np.ndarray | None = None
    offset: int = 0  # added to the positions that rope sees
    offset_from: int = NEVER
    memory_lost_at: int = NEVER
    ring_lost_at: int = NEVER
    cast_bits: np.ndarray | None = None  # the significant bits kept at each of the noise's points; 0 is all

    @classmethod
    def none(cls, spec: Block | Head, roles: Iterable[str]) -> "Tweaks":
        vectors = {role: np.array([1.0, 0.0]) for role in roles if role.endswith(("norm", "bias", "sinks"))}
        tweaks = cls(spec, float(spec.norm.epsilon), vectors)
        if isinstance(spec, Head):
            return tweaks.replace(softcap=spec.softcap and float(spec.softcap))
        if isinstance(mixer := spec.mixer, GatedDelta):
            return tweaks
        tweaks = tweaks.replace(scale=float(mixer.scale), frequencies=mixer.rope and frequencies(mixer.rope))
        if isinstance(mixer, Attention):
            return tweaks.replace(softcap=mixer.softcap and float(mixer.softcap), window=mixer.window or NEVER)
        return tweaks

    def rewritten(self, weights: Weights) -> tuple[Any, Weights]:
        spec = replace(self.spec, norm=replace(self.spec.norm, epsilon=self.epsilon))
        own = {name: value for name in ("softcap", "scale", "window") if (value := getattr(self, name)) is not None}
        spec = replace(spec, **own) if isinstance(spec, Head) else replace(spec, mixer=replace(spec.mixer, **own))
        edited = {
            role: weights[role].astype(edit.dtype) * edit[0] + edit[1]
            for role, edit in self.vectors.items()
            if role in weights
        }
        return spec, weights | edited

    def tap(self, point: str, values: Array, engine: Engine, *context: Any) -> Array:
        positions = engine.positions[..., None]
        if self.cast_bits is not None and point in POINTS:
            bits = self.cast_bits[POINTS.index(point)]
            values = jnp.where(bits > 0, replace(grids.bfloat16, significant_bits=bits)(values), values)
        match point:
            case "angle" if self.frequencies is not None:
                return jnp.where(positions >= self.offset_from, positions + self.offset, positions) * self.frequencies
            case "log_decay":
                return jnp.where(positions == self.memory_lost_at, FORGETTING, values)
            case "convolved":
                inputs, taps = context
                later, ring = positions >= self.ring_lost_at, jnp.zeros((1, taps.shape[1] - 1, len(taps)), values.dtype)
                afresh, _ = causal_convolution(jnp.where(later, inputs, 0), taps, ring, jnp.zeros(1, jnp.int32))
                return jnp.where(later, afresh, values)
        return values
