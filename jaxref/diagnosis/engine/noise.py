"""Random errors of an engine's size. Their sizes are data, so one compiled block serves every precision and seed."""

import math
import zlib
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxref.diagnosis.precisions import BF16_UNIT, F16_UNIT, F32_UNIT, Points, Precision, Profile
from jaxref.hooks.roundings import GGML_ROUNDINGS, Q8_K
from jaxref.hooks.scope import Hook, Scope
from jaxref.hooks.sites import Holds, Site
from jaxref.kernels.delta_rule import CHUNK
from jaxref.kernels.dispatch import Routed
from jaxref.spec import MainPlace, Spec
from jaxref.weights.matrix import FLOAT_KINDS, Matrix

KINDS = ("F32", "F16", "BF16", "quantised")
# The sizes below are fitted to real engines.
FLOAT32_FUNCTIONS = 2.0  # exp, rsqrt and the like are not correctly rounded
SUMMING = 0.5  # units for each root of a term, in a sum that is taken in order
HEAD_SUMMING = 1.0  # a few huge channels of a trained model cancel in each logit
LOST_TERMS = 0.007  # units that a softmax's total loses for each term in it. It is fitted to torch on a CPU
ANGLE_UNITS = 3.0
BLAS_LEAST = 32  # llama.cpp keeps a product with any side shorter than this from BLAS
INT8_HALF_STEP = 1.15 / 254  # of a block's largest value, with the same allowance as a unit has
ONE_ROUNDING = 0.74
# In units of a 16-bit type. Most stand for several roundings: a rope rounds its table, two products and their sum.
USUAL_ERRORS = {
    Holds.OPERAND: 1.1,
    Holds.PRODUCT: 0.9,
    Holds.ANGLE: 0.0,
    Holds.QUERY: 1.3,
    Holds.CACHED: 1.3,
    Holds.SCORES: 1.0,
    Holds.ATTENDED: 0.6,
    Holds.INDEX_SCORES: 20.0,  # far more than rounding, so that a floor holds each near choice of keys taken both ways
    Holds.CONVOLVED: 1.5,
    Holds.LOG_DECAY: 0.0,
    Holds.RECALLED: 1.3,
    Holds.ACTIVATED: 0.5,
    Holds.MERIT: 0.8,
    Holds.UPDATE: 0.7,
    Holds.STREAM: 0.85,
}


class Noise(Hook):
    """Each size is the bound of a uniform relative error."""

    seed: np.uint32
    at_site: Float[np.ndarray, " sites"]
    by_kind: Float[np.ndarray, " kinds"]  # on what a weight of each kind reads
    block_step: float  # on what a quantised weight reads, relative to the largest of its block
    through_blas: bool
    single: float  # float32's unit, for angles and decays
    summing: float  # of a product's partial sums, for each root of a term
    accumulator: float  # the unit in which attention sums its values
    smallest_normal: float
    padding: float = 0.0
    jitter: Float[np.ndarray, "batch time experts"] | None = None  # added to a router's merits

    @classmethod
    def of(cls, profile: Profile | None, spec: Spec, place: MainPlace, seed: int) -> "Noise":
        """Without a profile it is silent."""
        sites = spec.sites_of(place).values()
        if profile is None:
            return cls(np.uint32(0), np.zeros(len(sites)), np.zeros(len(KINDS)), 0.0, False, 0.0, 0.0, 0.0, 0.0)
        unit = profile.unit * (FLOAT32_FUNCTIONS if profile.unit == F32_UNIT else 1)
        llama_cpp, tf32 = profile.precision.is_llama_cpp, profile.precision == Precision.TF32
        sizes = [
            math.hypot(unit * (error_at(site) or 0), _summed_scores(site), llama_cpp * _ggml_halves(site))
            for site in sites
        ]
        narrows = llama_cpp and profile.narrows
        by_kind = (
            [0.0, F16_UNIT, BF16_UNIT, 0.0]
            if narrows
            else [ONE_ROUNDING * unit * (not profile.holds(k)) for k in KINDS]
        )
        if tf32:  # a weight of 16 bits fits
            sizes = [math.hypot(size, _tf32_products(site)) for size, site in zip(sizes, sites, strict=True)]
            by_kind = [F16_UNIT * (1.1 if kind in ("F16", "BF16") else 1.4) for kind in KINDS]
        return cls(
            np.uint32(seed),
            np.hypot(sizes, profile.extra[1] * among(sites, profile.extra[0])),
            np.array(by_kind),
            INT8_HALF_STEP * narrows,
            profile.through_blas,
            F32_UNIT,
            F32_UNIT * (HEAD_SUMMING if place is None else SUMMING),
            F16_UNIT if llama_cpp else F32_UNIT,
            profile.smallest_normal,
            float(profile.padding),
        )

    def wants(self, site: Site) -> bool:
        return error_at(site) is not None

    def __call__(self, site: Site, value: Array, at: Scope, *, weight: Any = None, rate: Any = 0.0, **_: Any) -> Array:
        size, hashed = jnp.abs(value), value
        variance = (self.at_site[list(at.sites).index(site.name)] * jnp.maximum(size, self.smallest_normal)) ** 2
        match site.holds:
            case Holds.OPERAND:
                variance += self._narrowing(size, weight) ** 2
            case Holds.PRODUCT:
                # Partial sums are as large as a typical output even where this one cancels.
                partial = size**2 + jnp.mean(size**2, axis=-1, keepdims=True)
                variance += self.summing**2 * weight.columns * partial
            case Holds.ATTENDED:
                ahead = 0 if at.span.sight is None or at.span.sight.ahead is None else at.span.sight.ahead
                variance += (SUMMING * self.accumulator * size) ** 2 * (at.span.slots + ahead + 1)[..., None, None]
            case Holds.INDEX_SCORES:
                # Many are exactly zero, and engines break such ties as they please.
                hashed = value + jnp.arange(value.shape[-1])
                if at.span.origin is not None:  # an indexer's own angles have no site
                    variance += (self.single * jnp.expand_dims(at.span.origin, range(1, size.ndim)) * size) ** 2
                variance += variance.mean(axis=-1, keepdims=True)
            case Holds.ANGLE:
                variance = (ANGLE_UNITS * self.single * (size + self.padding * site.rope.frequencies())) ** 2
            case Holds.LOG_DECAY:
                # A chunked kernel takes each decay as the difference of two running sums. And where the softplus is
                # log(1 + exp(x)), a small step errs by a whole unit of 1, which the decay's rate multiplies.
                sums = (site.summed_over or CHUNK) / 2 * size.mean(axis=1, keepdims=True)
                variance = self.single**2 * ((size + sums) ** 2 + rate**2)
            case Holds.MERIT if self.jitter is not None:
                value += self.jitter
        # The matrices that read one vector meet the same error in it.
        salt = zlib.crc32(site.name.rpartition(".")[2].encode())
        return value + jnp.sqrt(lax.stop_gradient(variance)).astype(value.dtype) * uniform(
            hashed, self.seed + np.uint32(salt)
        )

    def _narrowing(self, size: Array, weight: Matrix | Routed) -> Array:
        kind = "F32" if weight.kind == "F64" else weight.kind if weight.kind in FLOAT_KINDS else "quantised"
        error = self.by_kind[KINDS.index(kind)] * size
        block = 256 if GGML_ROUNDINGS.get(weight.kind) is Q8_K else 32
        if kind == "quantised" and size.shape[-1] % block == 0:
            largest = jnp.repeat(size.reshape(*size.shape[:-1], -1, block).max(axis=-1), block, axis=-1)
            # What is smaller than half a step rounds to zero, and so errs by no more than itself.
            error += jnp.minimum(self.block_step * largest, 2 * size)
        if isinstance(weight, Routed) or min(weight.rows, weight.columns) < BLAS_LEAST:
            return error
        return jnp.where(self.through_blas, 0, error)


def among(sites: Iterable[Site], points: Points) -> np.ndarray:
    return np.array([site.name in points or site.holds in points for site in sites])


def _summed_scores(site: Site) -> float:
    """A score is a float32 sum over a head's channels, whose error does not shrink when the sum cancels."""
    return SUMMING * F32_UNIT * (site.axes[-1][1] or 0) ** 0.5 if site.holds is Holds.QUERY else 0.0


def _tf32_products(site: Site) -> float:
    """Attention, convolutions and a recurrence's chunks may be products too. A recurrence has several in a row."""
    if site.holds in (Holds.QUERY, Holds.CACHED, Holds.ATTENDED, Holds.CONVOLVED):
        return 1.1 * F16_UNIT
    return 2 * F16_UNIT * (site.holds is Holds.RECALLED)


def _ggml_halves(site: Site) -> float:
    """llama.cpp's attention is in float16, and so is its table of GELU."""
    if site.activation in ("gelu", "gelu_tanh", "gelu_sigmoid"):
        return 1.5 * F16_UNIT
    return F16_UNIT * (site.holds in (Holds.QUERY, Holds.CACHED, Holds.ATTENDED))


def uniform(values: Array, seed: Array | np.uint32) -> Array:
    """From -1 to 1, by a hash of each value: as in a real rounding, equal values err alike, however they are tiled."""
    bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.uint32) ^ (seed * np.uint32(0x9E3779B1))
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    return lax.bitcast_convert_type(bits, jnp.int32).astype(values.dtype) * 2.0**-31


def error_at(site: Site) -> float | None:
    """None where an engine never holds the value in its own type."""
    return USUAL_ERRORS.get(site.holds) if site.steps is None else ONE_ROUNDING * site.steps**0.5
