"""Random errors of an engine's size. Their sizes are data, so one compiled block serves every precision and seed."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float

from jaxref.diagnosis.precisions import BF16_UNIT, F16_SMALLEST_NORMAL, F16_UNIT, F32_UNIT, Precision
from jaxref.hooks.arithmetic import Engine
from jaxref.hooks.roundings import GGML_ROUNDINGS, Q8_K
from jaxref.kernels.delta_rule import CHUNK
from jaxref.spec import Attention, Block, Experts, Head, LatentAttention
from jaxref.weights.matrix import FLOAT_KINDS, Matrix

# The error at each point of a 16-bit engine, in units. One rounding has the mean square of 0.74 uniform units, and most
# points stand for several: a rope rounds its table, two products and their sum.
ROUNDINGS = {
    "mixer_normed": 0.0, "ffn_normed": 0.0, "head_normed": 0.0,  # counted in "product_in"
    "product_in": 1.1, "product_out": 0.9, "query": 1.3, "key": 1.3, "value": 0.0, "scores": 1.0, "attended": 0.6,
    "convolved": 1.5, "recalled": 1.3, "activated": 0.5, "merit": 0.8, "update": 0.7, "stream": 0.85,
    "index_scores": 20.0,  # far more than rounding, so that the floor holds each near choice of keys taken both ways
}  # fmt: skip
POINTS = tuple(ROUNDINGS)
KINDS = ("F32", "F16", "BF16", "quantised")
FLOAT32_FUNCTIONS = 2.0  # exp, rsqrt and the like are not correctly rounded
SUMMING = 0.5  # units for each root of a term, in a sum that is taken in order
HEAD_SUMMING = 1.0  # a few huge channels of a trained model cancel in each logit
ANGLE_UNITS = 3.0
BLAS_LEAST = 32  # llama.cpp keeps a product with any side shorter than this from BLAS
INT8_HALF_STEP = 1.15 / 254  # of a block's largest value, with the same allowance as a unit has


@dataclass(frozen=True)
class Profile:
    """An arithmetic whose floor can be measured. `extra` adds relative error at some points, as a stray cast does."""

    precision: Precision
    through_blas: bool = False
    narrows: bool = True  # llama.cpp's activation rounding, unless the run makes a declared one instead
    extra: Mapping[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.precision} through BLAS" if self.through_blas else str(self.precision)

    @property
    def unit(self) -> float:
        return {Precision.F16: F16_UNIT, Precision.BF16: BF16_UNIT}.get(self.precision, F32_UNIT)

    def holds(self, kind: str) -> bool:
        """Whether the engine can keep a weight of this stored type without rounding it."""
        return self.unit == F32_UNIT or kind == "BF16" or kind == self.precision.upper()


class Noise(struct.PyTreeNode):
    """Each size is the bound of a uniform relative error."""

    seed: np.uint32
    at_point: Float[np.ndarray, " points"]
    by_kind: Float[np.ndarray, " kinds"]  # on what a weight of each kind reads
    block_step: float  # on what a quantised weight reads, relative to the largest of its block
    through_blas: bool
    single: float  # float32's unit, for angles and decays
    summing: float  # of a product's partial sums, for each root of a term
    accumulator: float  # the unit in which attention sums its values
    smallest_normal: float
    jitter: Float[np.ndarray, "batch time experts"] | None = None  # added to a router's merits

    @classmethod
    def silent(cls) -> "Noise":
        return cls(np.uint32(0), np.zeros(len(POINTS)), np.zeros(len(KINDS)), 0.0, False, 0.0, 0.0, 0.0, 0.0)

    @classmethod
    def of(cls, profile: Profile, part: Block | Head, seed: int) -> "Noise":
        unit = profile.unit * (FLOAT32_FUNCTIONS if profile.unit == F32_UNIT else 1)
        sizes = {point: unit * count for point, count in ROUNDINGS.items()}
        llama_cpp = profile.precision == Precision.LLAMA_CPP
        for extra in (_summed_scores(part), _ggml_halves(part) if llama_cpp else {}, profile.extra):
            sizes |= {point: math.hypot(sizes[point], size) for point, size in extra.items()}
        narrows = llama_cpp and profile.narrows
        by_kind = [0.0, F16_UNIT, BF16_UNIT, 0.0] if narrows else [0.74 * unit * (not profile.holds(k)) for k in KINDS]
        return cls(
            np.uint32(seed),
            np.array(list(sizes.values())),
            np.array(by_kind),
            INT8_HALF_STEP * narrows,
            profile.through_blas,
            F32_UNIT,
            F32_UNIT * (HEAD_SUMMING if isinstance(part, Head) else SUMMING),
            F16_UNIT if llama_cpp else F32_UNIT,
            F16_SMALLEST_NORMAL * (profile.precision == Precision.F16),
        )

    def tap(self, point: str, values: Array, engine: Engine, *context: Any) -> Array:
        size, hashed = jnp.abs(values), values
        variance = 0.0 * size
        if point in POINTS:
            variance = (self.at_point[POINTS.index(point)] * jnp.maximum(size, self.smallest_normal)) ** 2
        match point:
            case "product_in":
                variance += self._narrowing(size, context[0], engine) ** 2
            case "product_out":
                # Partial sums are as large as a typical output even where this one cancels.
                partial = size**2 + jnp.mean(size**2, axis=-1, keepdims=True)
                variance += self.summing**2 * context[0].columns * partial
            case "attended":
                terms = (engine.positions + 1)[..., None, None, None]
                variance += (SUMMING * self.accumulator * size) ** 2 * terms
            case "index_scores":
                # Many are exactly zero, and engines break such ties as they please.
                hashed = values + jnp.arange(values.shape[-1])
                variance += variance.mean(axis=-1, keepdims=True)
            case "angle":
                variance = (ANGLE_UNITS * self.single * size) ** 2
            case "log_decay":
                # A chunked kernel takes each decay as the difference of two running sums.
                variance = (self.single * (size + CHUNK / 2 * size.mean(axis=1, keepdims=True))) ** 2
            case "merit" if self.jitter is not None:
                values += self.jitter
        return values + jnp.sqrt(variance) * _uniform(hashed, self.seed + np.uint32(zlib.crc32(point.encode())))

    def _narrowing(self, size: Array, weight: Matrix, engine: Engine) -> Array:
        kind = "F32" if weight.kind == "F64" else weight.kind if weight.kind in FLOAT_KINDS else "quantised"
        error = self.by_kind[KINDS.index(kind)] * size
        block = 256 if GGML_ROUNDINGS.get(weight.kind, Q8_K) is Q8_K else 32
        if kind == "quantised" and size.shape[-1] % block == 0:
            largest = jnp.repeat(size.reshape(*size.shape[:-1], -1, block).max(axis=-1), block, axis=-1)
            # What is smaller than half a step rounds to zero, and so errs by no more than itself.
            error += jnp.minimum(self.block_step * largest, 2 * size)
        if engine.in_expert or min(weight.rows, weight.columns) < BLAS_LEAST:
            return error
        return jnp.where(self.through_blas, 0, error)


def _summed_scores(part: Block | Head) -> dict[str, float]:
    """A score is a float32 sum over a head's channels, whose error does not shrink when the sum cancels."""
    mixer = part.mixer if isinstance(part, Block) else None
    if not isinstance(mixer, Attention | LatentAttention):
        return {}
    return {"query": SUMMING * F32_UNIT * (mixer.head_dim if isinstance(mixer, Attention) else mixer.key_width) ** 0.5}


def _ggml_halves(part: Block | Head) -> dict[str, float]:
    """llama.cpp's attention is in float16, and so is its table of GELU."""
    if isinstance(part, Head):
        return {}
    layer = part.feed_forward.expert if isinstance(part.feed_forward, Experts) else part.feed_forward
    table = {"activated": 1.5 * F16_UNIT} if layer.activation in ("gelu", "gelu_tanh", "gelu_sigmoid") else {}
    return dict.fromkeys(("query", "key", "value", "attended"), F16_UNIT) | table


def _uniform(values: Array, seed: Array | np.uint32) -> Array:
    """From -1 to 1, by a hash of each value: as in a real rounding, equal values err alike, however they are tiled."""
    bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.uint32) ^ (seed * np.uint32(0x9E3779B1))
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    return lax.bitcast_convert_type(bits, jnp.int32).astype(values.dtype) * 2.0**-31
