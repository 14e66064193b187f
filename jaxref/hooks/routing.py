"""The hook that flips or forces a router's choices, and records how close they were."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float, Int

from jaxref.hooks.calls import FlipTable, flipped_routes
from jaxref.hooks.scope import Hook, Scope
from jaxref.hooks.sites import Holds, Site
from jaxref.kernels.ranking import best

ROUTING = "routing"  # the key of its margins in a record


class RoutingMargins(struct.PyTreeNode):
    """A router's cuts: between groups, if it has any, then between experts."""

    margin: Float[Array, "batch time cuts"]
    score: Float[Array, "batch time cuts"]
    routes: Int[Array, "batch time chosen"]  # the experts used
    preferred: Int[Array, "batch time chosen"]  # the router's own choice, before flips and forced routes
    merit: Float[Array, "batch time experts"]  # what it ranked them by


class Rerouter(Hook):
    records: bool = struct.field(pytree_node=False)
    flips: FlipTable | None
    forced: Int[Array, "batch time chosen"] | None  # -1 leaves a token to the router

    def wants(self, site: Site) -> bool:
        return site.holds is Holds.ROUTES

    def __call__(self, site: Site, value: Array, at: Scope, **_: Any) -> Array:
        earlier = [(at.sites[name], values) for name, values in at.passed.items()]
        contests = [(each.kept, merits) for each, merits in earlier if each.holds is Holds.CONTEST]
        # The last kept and the first passed over, in each contest. The last contest is between the experts.
        edges = [best(merits, kept + 1)[..., -2:] if kept else None for kept, merits in contests]
        routes = value
        if self.flips is not None and at.layer is not None and edges and edges[-1] is not None:
            flipped = flipped_routes(jnp.asarray(self.flips), at.layer, at.span.slots)
            routes = routes.at[..., -1].set(jnp.where(flipped, edges[-1][..., 1], routes[..., -1]))
        if self.forced is not None:
            routes = jnp.where(self.forced[..., :1] >= 0, self.forced.astype(jnp.int32), routes)
        if self.records:
            unranked = jnp.zeros((*value.shape[:2], site.experts))  # where a table names the experts
            merit = next((values for each, values in earlier if each.holds is Holds.MERIT), unranked)
            with_edges = zip((merits for _, merits in contests), edges, strict=True)
            cuts = [jnp.take_along_axis(merits, edge, axis=-1) for merits, edge in with_edges if edge is not None]
            sides = jnp.stack(cuts, axis=-2) if cuts else jnp.zeros((*merit.shape[:-1], 0, 2), merit.dtype)
            at.record[ROUTING] = RoutingMargins(sides[..., 0] - sides[..., 1], sides[..., 0], routes, value, merit)
        return routes
