"""Chooses each token's experts, and their weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxref.hooks.arithmetic import Operand, RoutingMargins
from jaxref.layers.linear import linear
from jaxref.spec import Experts
from jaxref.weights.matrix import Weights


class Routes(NamedTuple):
    experts: Int[Array, "batch time chosen"]  # -1 for none, as for padding
    weights: Float[Array, "batch time chosen"]


def route(spec: Experts, weights: Weights, x: Operand, valid: Array) -> Routes:
    engine = x.engine
    logits = linear(x, weights["router"], weights.get("router_bias"))
    scores = jax.nn.softmax(logits) if spec.scoring == "softmax" else jax.nn.sigmoid(logits)
    merit = scores + weights["selection_bias"].astype(scores.dtype) if spec.selection_bias else scores
    merit = engine.tap("merit", lax.stop_gradient(merit))

    cuts = []
    eligible = jnp.ones(merit.shape, bool)
    if (groups := spec.groups) and groups.chosen < groups.count:
        members = merit.reshape(*merit.shape[:-1], groups.count, -1)
        group_merit = jnp.take_along_axis(members, _ranked(members, groups.scored_by), axis=-1).sum(axis=-1)
        ranked = _ranked(group_merit, groups.chosen + 1)
        cuts.append(jnp.take_along_axis(group_merit, ranked[..., -2:], axis=-1))
        kept = (ranked[..., :-1, None] == jnp.arange(groups.count, dtype=jnp.int32)).any(axis=-2)
        eligible = jnp.repeat(kept, members.shape[-1], axis=-1)

    ranked = _ranked(merit, spec.chosen + spec.has_runner_up, eligible)
    chosen = preferred = ranked[..., : spec.chosen]
    if spec.has_runner_up:
        cuts.append(jnp.take_along_axis(merit, ranked[..., -2:], axis=-1))
        if (flipped := engine.flipped_routes()) is not None:
            chosen = chosen.at[..., -1].set(jnp.where(flipped, ranked[..., -1], ranked[..., -2]))
    if (forced := engine.controls.routes) is not None:
        chosen = jnp.where(forced[..., :1] >= 0, forced.astype(jnp.int32), chosen)
    sides = jnp.stack(cuts, axis=-2) if cuts else jnp.zeros((*merit.shape[:-1], 0, 2), merit.dtype)
    engine.note("routing", RoutingMargins(sides[..., 0] - sides[..., 1], sides[..., 0], chosen, preferred, merit))

    # An expert that does not exist, forced under jit, reads NaN here.
    shares = jnp.take_along_axis(scores, jnp.where(chosen < 0, spec.count, chosen), axis=-1, mode="fill")
    # An expert whose merit is NaN ranks last, and would drop out unseen.
    shares = jnp.where(jnp.isnan(merit).any(axis=-1, keepdims=True), jnp.nan, shares)
    if spec.normalise:
        shares /= shares.sum(axis=-1, keepdims=True)
    return Routes(jnp.where(valid[..., None], chosen.clip(0, spec.count - 1), -1), shares * spec.scale)


def _ranked(merit: Array, count: int, eligible: Array | bool = True) -> Int[Array, "*shape count"]:
    """The indices of the best, in order. Equals rank by lower index, and NaN last."""
    comparable = jnp.where(jnp.isnan(merit), float(jnp.finfo(merit.dtype).min), merit)
    return lax.top_k(jnp.where(eligible, comparable, -jnp.inf), count)[1]
