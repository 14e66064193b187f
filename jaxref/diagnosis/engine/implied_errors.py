"""Errors that an engine must make if it makes the declared roundings, though no mode names them."""

import math
import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxref.diagnosis.engine.noise import uniform
from jaxref.diagnosis.engine.rescaling import is_block_fp8, with_largest_scale
from jaxref.diagnosis.precisions import FP8_LOSS, FP8_PROMOTED_EVERY, FP8_SCATTER, Profile
from jaxref.hooks.choosing import cache_rotation, operand_rounding
from jaxref.hooks.mode_names import FLOAT_CACHES, GGML_CACHES, cache_mode, operand_mode
from jaxref.hooks.modes import Arithmetic, KVStorage
from jaxref.hooks.rotation import while_rotated
from jaxref.hooks.roundings import q8_0
from jaxref.hooks.scope import Hook, Scope
from jaxref.hooks.sites import Holds, Site
from jaxref.weights.matrix import FLOAT_KINDS, Weights

E4M3_ERROR = 0.74 * 2.0**-4  # the bound of a uniform relative error that is as large as one rounding's
MOVE = 0.125  # of a value, which is a whole step of E4M3's or more
UNMOVED_EVERY = 4  # runs, so that the floor also covers an engine that rounds just as was declared


class ImpliedErrors(Hook):
    """An FP8 product needs FP8 weights, and truncates its sums. llama.cpp rounds a query to meet quantised keys."""

    arithmetic: Arithmetic = struct.field(pytree_node=False)
    rounds_queries: bool = struct.field(pytree_node=False)
    rescales: bool = struct.field(pytree_node=False)
    seed: np.uint32

    @classmethod
    def of(cls, profile: Profile | None, seed: np.uint32) -> tuple["ImpliedErrors", ...]:
        """One hook, or none where nothing is implied."""
        if profile is None:
            return ()
        queries = profile.precision.is_llama_cpp and cache_mode(profile.roundings.kv).keys.codes in GGML_CACHES
        return (
            (cls(profile.roundings, queries, profile.rescales, seed),)
            if queries or _may_be_fp8(profile.roundings)
            else ()
        )

    def rewritten(self, part: Any, weights: Weights) -> tuple[Any, Weights]:
        return part, {role: with_largest_scale(each) for role, each in weights.items()} if self.rescales else weights

    def wants(self, site: Site) -> bool:
        if site.holds is Holds.QUERY:
            return self.rounds_queries
        return site.holds in (Holds.OPERAND, Holds.PRODUCT) and site.call is not None and _may_be_fp8(self.arithmetic)

    def __call__(self, site: Site, value: Array, at: Scope, *, weight: Any = None, **_: Any) -> Array:
        if site.holds is Holds.QUERY:
            return self._rounded_queries(value, at)
        if not self._in_fp8(_operand_of(site, at), weight):
            return value
        seed = self.seed * np.uint32(0x01000193) + np.uint32(zlib.crc32(site.name.encode()))
        if site.holds is Holds.PRODUCT:
            partial = jnp.sqrt((value**2 + jnp.mean(value**2, axis=-1, keepdims=True)) / 3)
            return value + _truncation(weight.columns) * partial * uniform(value, seed)
        if weight.kind not in FLOAT_KINDS and not (self.rescales and is_block_fp8(weight.asks)):
            return value
        # Errors in the weights move a product as much as equal ones in what it reads, if all tokens share those.
        return value * (1 + E4M3_ERROR * uniform(jnp.arange(value.shape[-1], dtype=value.dtype), seed))

    def _in_fp8(self, operand: Site, weight: Any) -> bool:
        rounding = operand_rounding(self.arithmetic, operand, weight)
        return rounding is not None and (rounding.scheme is None or rounding.scheme.codes == "E4M3")

    def _rounded_queries(self, queries: Array, at: Scope) -> Array:
        keys = next((site for site in at.sites.values() if site.holds is Holds.CACHED), None)
        if queries.shape[-1] % 32:  # llama.cpp refuses a quantised cache for such heads
            return queries
        size = cache_rotation(self.arithmetic, keys, at.sites.values()) if keys else None
        return while_rotated(lambda rows: q8_0(rows, lambda word: None).values, queries, size)


def _operand_of(site: Site, at: Scope) -> Site:
    """A matrix declares what it reads just before what it gives."""
    sites = list(at.sites.values())
    return sites[sites.index(site) - (site.holds is Holds.PRODUCT)]


def _may_be_fp8(arithmetic: Arithmetic) -> bool:
    return operand_mode(arithmetic.activations).format.codes in ("fp8", "mxfp8", "checkpoint")


def _truncation(terms: int) -> float:
    """The bound of a uniform error in an H100's sum, as a share of a typical partial sum, if it is never promoted."""
    loss = FP8_LOSS * min(math.sqrt(terms / FP8_PROMOTED_EVERY), 10)
    return math.sqrt(3 * terms) * math.hypot(FP8_SCATTER, loss)


class Dither(Hook):
    """Makes each noisy run draw new errors from a quantised cache.

    An engine's own noise is far finer than such a cache's steps, so every run would make nearly the same errors. An
    engine with another scale makes others of the same size, and sharp attention would then call it faulty. So each
    cached value is moved before it is rounded, and moved back after.
    """

    returns: bool = struct.field(pytree_node=False)
    size: float
    seed: np.uint32

    @classmethod
    def around(cls, arithmetic: Arithmetic, run: int) -> tuple[tuple[Hook, ...], tuple[Hook, ...]]:
        """The hooks for before the rounding and for after it. A checkpoint's own scales leave no doubt."""
        mode = cache_mode(arithmetic.kv)
        if mode.read_from or {mode.keys.codes, mode.values.codes} <= {*FLOAT_CACHES, KVStorage.CHECKPOINT}:
            return (), ()
        size, seed = MOVE * bool(run % UNMOVED_EVERY), np.uint32(run * 0x9E37 + 0x79B9)
        return (cls(False, size, seed),), (cls(True, size, seed),)

    def wants(self, site: Site) -> bool:
        return site.holds is Holds.CACHED

    def __call__(self, site: Site, value: Array, at: Scope, **_: Any) -> Array:
        if self.returns:
            return value - at.memo["dither"]
        at.memo["dither"] = self.size * value * uniform(value, self.seed)
        return value + at.memo["dither"]
