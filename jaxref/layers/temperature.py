"""Queries that grow with their position, so that attention stays sharp among many keys."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.layers.declaration import Feature


@dataclass(frozen=True)
class Temperature:
    """Queries at position p are multiplied by 1 + scale * log(1 + floor((p + offset) / interval))."""

    scale: float
    interval: int
    offset: int = 1

    def factors(self, positions: Array, dtype: np.dtype) -> Array:
        return 1 + self.scale * jnp.log1p(((positions + self.offset) // self.interval).astype(dtype))

    @property
    def feature(self) -> Feature:
        return Feature("temperature", self.interval - self.offset, "positions")
