"""The hook that records what the model makes of a site, and goes on with the engine's value instead."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxref.diagnosis.dumps.sites import row_shape
from jaxref.diagnosis.dumps.values import Values
from jaxref.diagnosis.engine.noise import Noise, uniform
from jaxref.diagnosis.floors.scores import LARGEST
from jaxref.diagnosis.numpy_or_jax import placed
from jaxref.diagnosis.precisions import F32_UNIT, Profile
from jaxref.hooks.patches import Captured
from jaxref.hooks.scope import Hook, Scope
from jaxref.hooks.sites import Holds, Site

# The error of a site's own last few operations, in units, which the noise elsewhere need not cover. All are fitted.
OWN_ERROR, OWN_FLOAT32_ERROR = 1.2, 8.0
CANCELLING = 0.4
READ_BY_PRODUCTS = (Holds.OPERAND, Holds.QUERY, Holds.CACHED)


class Substitute(struct.PyTreeNode):
    """An engine's values at one site."""

    rows: np.ndarray  # of the last positions, flat
    known: np.ndarray | None
    first: int  # the position of the first
    unit: float  # of the stored type
    row: tuple[int, ...] = struct.field(pytree_node=False)  # the shape of one

    @classmethod
    def of(cls, site: Site, values: Values, time: int) -> "Substitute":
        """`time` is the dump's length."""
        rows, known = placed((values.array, values.known))
        return cls(rows, known, time - len(values.array), values.unit, row_shape(site, time))

    def at(self, positions: Array, row: tuple[int, ...]) -> tuple[Array, Array]:
        """The values at these positions, and which are known, with as many keys as the call has."""
        index = positions - self.first
        values = jnp.take(self.rows, index, axis=0, mode="clip")
        known = jnp.broadcast_to(((index >= 0) & (index < len(self.rows)))[..., None], values.shape)
        known &= True if self.known is None else jnp.take(self.known, index, axis=0, mode="clip")
        return _fitted(values.reshape(*index.shape, *self.row), row), _fitted(
            known.reshape(*index.shape, *self.row), row
        )


class Substitution(Hook):
    by_tile = False
    substitutes: Mapping[str, Substitute]  # by a site's name within its block
    noise: Noise | None  # None in a run that is differentiated, which even a silent noise would spoil
    error: float  # the bound of a relative error on what is recorded
    unit: float  # of the engine. A dump that is as narrow holds just what the engine had
    rounders: tuple[Hook, ...]  # they have had their turn, and an engine may have dumped its value before that

    @classmethod
    def of(
        cls, fed: Mapping[str, Substitute], noise: Noise | None, profile: Profile | None, rounders: tuple[Hook, ...]
    ) -> "Substitution":
        unit = profile.unit if profile else 0.0
        error = unit * (OWN_FLOAT32_ERROR if unit == F32_UNIT else OWN_ERROR)
        return cls(fed, noise, error, unit or 1.0, rounders)

    def wants(self, site: Site) -> bool:
        return site.name in self.substitutes

    def __call__(self, site: Site, value: Array, at: Scope, **context: Any) -> Array:
        fed, own = self.substitutes[site.name], jnp.moveaxis(value, site.time_axis, 1)
        given, known = fed.at(at.span.slots, own.shape[2:])
        given, mine = given.astype(own.dtype), own
        if site.holds is Holds.ROUTES:
            # The same experts in another order are the same route.
            mine = jnp.where((jnp.sort(own) == jnp.sort(given)).all(axis=-1, keepdims=True), given, own)
        else:
            if site.by_route:
                given, mine = _paired(given, own)
            if site.holds is Holds.ANGLE:  # an engine may have taken whole turns away
                mine += 2 * np.pi * jnp.round((given - mine) / (2 * np.pi))
            mine = mine.clip(-LARGEST, LARGEST)
            if noise := self.noise:
                mine += self.error * _size(mine, known, noise) * uniform(mine, noise.seed + np.uint32(1))
                given *= 1 + jnp.where(fed.unit > self.unit, fed.unit, 0) * uniform(given, noise.seed)
        at.record[site.name] = Captured(_fitted(mine, fed.row).reshape(*own.shape[:2], -1))

        engines = jnp.moveaxis(jnp.where(known, given, own), 1, site.time_axis)
        if carried_on := context.get("carried_on"):
            return carried_on(value, engines)
        if site.holds in READ_BY_PRODUCTS and self.noise and self.noise.wants(site):
            # Their noise includes what the next product does: it narrows them, or errs in its sum.
            narrowed = site.holds is Holds.OPERAND or self.unit == F32_UNIT
            engines = jnp.where(narrowed, self.noise(site, engines, at, **context), engines)
        for rounder in self.rounders:
            if rounder.wants(site) and site.holds is not Holds.PRODUCT:
                engines = rounder(site, engines, at, **context)
        return engines


def _size(value: Array, known: Array, noise: Noise) -> Array:
    """A sum that cancels still has the error of its terms, which are as large as its neighbours."""
    typical = jnp.where(known, value**2, 0).mean(axis=-1, keepdims=True) if value.ndim > 2 else 0
    return jnp.sqrt(value**2 + CANCELLING**2 * typical + noise.smallest_normal**2)


def _fitted(array: Array, row: tuple[int, ...]) -> Array:
    """Cut, or padded with zeros, to [batch, time, *row]."""
    array = array[:, :, *map(slice, row)]
    return jnp.pad(array, [(0, 0), (0, 0), *((0, size - own) for size, own in zip(row, array.shape[2:], strict=True))])


def _paired(given: Array, own: Array) -> tuple[Array, Array]:
    """An engine may list a token's routes in any order. Gives its rows in our order, and ours in its order."""
    theirs, ours = (each.reshape(*each.shape[:3], -1) for each in (given, own))
    distance = jnp.square(theirs[:, :, :, None] - ours[:, :, None]).sum(axis=-1)
    nearest_theirs, nearest_ours = distance.argmin(axis=2), distance.argmin(axis=3)
    in_order = jnp.arange(own.shape[2])
    one_to_one = (jnp.take_along_axis(nearest_ours, nearest_theirs, -1) == in_order).all(axis=-1, keepdims=True)

    def taken(rows: Array, order: Array) -> Array:
        return jnp.take_along_axis(rows, jnp.where(one_to_one, order, in_order)[..., None], 2).reshape(own.shape)

    return taken(theirs, nearest_theirs), taken(ours, nearest_ours)
