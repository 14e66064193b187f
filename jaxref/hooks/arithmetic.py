"""The hook that rounds as an engine does, flips the roundings that it is told to, and records their margins."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float

from jaxref.hooks import grids
from jaxref.hooks.calls import FlipTable, flipped_elements
from jaxref.hooks.choosing import cache_rotation, cache_rounding, keeper_of_cache, operand_rounding
from jaxref.hooks.mode_names import cache_mode
from jaxref.hooks.modes import Activations, Arithmetic, StateStorage
from jaxref.hooks.rotation import while_rotated
from jaxref.hooks.roundings import Rounded, Rounding, straight_through
from jaxref.hooks.scope import Hook, Scope
from jaxref.hooks.sites import Holds, Site
from jaxref.kernels.attention.late_cache import LateCache
from jaxref.kernels.dispatch import Routed
from jaxref.kernels.product import minimums_product
from jaxref.weights.schemes import CACHE_SCALES, OPERAND_SCALE


class RoundingMargins(struct.PyTreeNode):
    """The margin of every element at one site. At `expert_hidden` each token has a row for each of its routes."""

    site: str = struct.field(pytree_node=False)
    words: tuple[int, ...] = struct.field(pytree_node=False)
    margin: Float[Array, "batch time *chosen width words"]
    step: Float[Array, "batch time width"] | None = None  # of cache elements; an int8 word's is 1


class Rounder(Hook):
    arithmetic: Arithmetic = struct.field(pytree_node=False)
    records: bool = struct.field(pytree_node=False)
    flips: FlipTable | None

    def wants(self, site: Site) -> bool:
        if site.holds in (Holds.OPERAND, Holds.PRODUCT):
            return site.call is not None and self.arithmetic.activations != Activations.EXACT
        return site.holds is Holds.CACHED or (site.holds is Holds.MEMORY and self.arithmetic.state == StateStorage.BF16)

    def __call__(self, site: Site, value: Array, at: Scope, *, weight: Any = None, **_: Any) -> Array:
        match site.holds:
            case Holds.MEMORY:
                return straight_through(value, grids.bfloat16(grids.float32(value)))
            case Holds.CACHED if not cache_mode(self.arithmetic.kv).read_from:
                return self._stored(site, value, at)
            case Holds.OPERAND if rounding := operand_rounding(self.arithmetic, site, weight):
                if rounding.scheme and rounding.scheme.is_stored:
                    at.memo["sum error"] = None
                    return self._under_own_scale(site, value, at, weight)
                # A vector is rounded once, however many matrices read it.
                known = at.memo.setdefault(rounding.scheme or rounding, [])
                if (rounded := next((done for vector, done in known if vector is value), None)) is None:
                    rounded = self._round(rounding, site, value, at, weight.routes if site.by_route else None)
                    known.append((value, rounded))
                at.memo["sum error"] = rounded.sum_error
                return rounded.values
            case Holds.OPERAND:
                at.memo["sum error"] = None
            case Holds.PRODUCT if (sum_error := at.memo["sum error"]) is not None:
                # ggml multiplies each block's minimum by the stored sum of the activations, which is itself rounded.
                return value + weight.through(minimums_product, sum_error)
        return value

    def late_cache(self, at: Scope) -> LateCache | None:
        if not (position := cache_mode(self.arithmetic.kv).read_from):
            return None
        sites = {site.call: site for site in at.sites.values() if site.holds is Holds.CACHED}
        return LateCache(position, lambda call, rows: self._stored(sites[call], rows, at))

    def _stored(self, site: Site, value: Float[Array, "batch time heads dim"], at: Scope) -> Array:
        keeper = keeper_of_cache(at.weights.values())
        scale = keeper and keeper.shared.get(CACHE_SCALES[str(site.call)])
        if not (rounding := cache_rounding(self.arithmetic, site, keeper, scale)):
            return value
        rows = value.reshape(*value.shape[:2], -1)  # all the heads of a token are one row
        size = cache_rotation(self.arithmetic, site, at.sites.values())
        return while_rotated(lambda x: self._round(rounding, site, x, at).values, rows, size).reshape(value.shape)

    def _under_own_scale(self, site: Site, value: Array, at: Scope, weight: Any) -> Array:
        """Each matrix stores a scale for what it reads. So does each expert, and a token is rounded for each route."""
        scale, routes, factor = weight.shared[OPERAND_SCALE], None, None
        if isinstance(weight, Routed):
            scale = scale[weight.routes]
            if site.by_route:
                routes = weight.routes
            else:
                value, factor = jnp.repeat(value[:, :, None], weight.routes.shape[-1], axis=2), weight.factor
        rounding = operand_rounding(self.arithmetic, site, weight, scale)
        assert rounding
        rounded = self._round(rounding, site, value, at, routes).values
        return rounded if factor is None else rounded * factor[..., None]

    def _round(self, rounding: Rounding, site: Site, rows: Array, at: Scope, routes: Array | None = None) -> Rounded:
        for_each_route = rows.ndim == 4 and routes is None  # copies of one vector, which has one set of calls

        def flipped(word: int) -> Array | None:
            if self.flips is None or at.layer is None or word not in rounding.words:
                return None
            slots = at.span.slots if routes is None else jnp.where(routes < 0, -1, at.span.slots[..., None])
            table, expert = jnp.asarray(self.flips), 0 if routes is None else routes
            found = flipped_elements(table, at.layer, site.call, expert, word, slots, rows.shape[-1])
            return jnp.broadcast_to(found[:, :, None], rows.shape) if for_each_route else found

        read = lax.stop_gradient(rows)
        if rounding.across_tokens:  # padding must not set the scale
            read = jnp.where(jnp.expand_dims(at.span.valid, tuple(range(2, rows.ndim))), read, 0)
        rounded = rounding.round(read, flipped)
        if rounding.words and self.records:
            margin = jnp.stack([rounded.margins[word] for word in rounding.words], axis=-1)
            margin = margin.min(axis=2) if for_each_route else margin
            name = f"{site.call} {rounding.scheme or rounding.round.__name__}"
            if name in at.record:  # another matrix has read this vector, perhaps under another scale
                margin = jnp.minimum(margin, at.record[name].margin)
            at.record[name] = RoundingMargins(str(site.call), rounding.words, margin, rounded.step)
        return replace(rounded, values=straight_through(rows, rounded.values))
