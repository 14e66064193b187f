"""Phi's routing. Each chosen expert's weight is a softmax over the scores near its own, without the better chosen.

A score s is near a score t if t - s ≤ 2 jitter max(|s|, t).
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxref.layers.declaration import Declarations, Holds, Scope, site
from jaxref.layers.experts import Experts, Routes, Shares


@dataclass(frozen=True, kw_only=True)
class SparseMixer(Experts):
    jitter: float

    def weigh(self, chosen: Shares, routes: Routes, scores: Float[Array, "batch time experts"], at: Scope) -> Shares:
        compared = at("compared", lax.stop_gradient(scores))
        own, others = jnp.take_along_axis(compared, routes, axis=-1, mode="clip")[..., None], compared[:, :, None]
        near = own - others <= 2 * self.jitter * jnp.maximum(jnp.abs(others), own)

        is_route = routes[..., None] == jnp.arange(self.count, dtype=routes.dtype)
        # By rank, and not by place, since an engine may list its routes in any order.
        mine, theirs = chosen[..., :, None], chosen[..., None, :]
        better = (theirs > mine) | ((theirs == mine) & (routes[..., None, :] < routes[..., :, None]))
        taken = (better[..., None] & is_route[:, :, None]).any(axis=3)
        return jnp.exp(
            chosen - jax.nn.logsumexp(jnp.where(is_route | (near & ~taken), scores[:, :, None], -jnp.inf), -1)
        )

    def declare_weighing(self) -> Declarations:
        yield site("compared", "the scores, for deciding which are near", Holds.INDEX_SCORES, experts=self.count)
