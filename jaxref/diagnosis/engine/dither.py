"""Makes each noisy run draw new errors from a quantised cache.

An engine's own noise is far finer than such a cache's steps, so every run would make nearly the same errors. An engine
with another scale makes others of the same size, and sharp attention would then call it faulty. So each cached value
is moved before it is rounded, and moved back after.
"""

from typing import Any

import numpy as np
from flax import struct
from jax import Array

from jaxref.diagnosis.engine.noise import uniform
from jaxref.hooks.mode_names import FLOAT_CACHES, cache_mode
from jaxref.hooks.modes import Arithmetic, KVStorage
from jaxref.hooks.scope import Hook, Scope
from jaxref.hooks.sites import Holds, Site

MOVE = 0.125  # of a value, which is a whole step of E4M3's or more
UNMOVED_EVERY = 4  # runs, so that the floor also covers an engine that rounds just as was declared


class Dither(Hook):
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
