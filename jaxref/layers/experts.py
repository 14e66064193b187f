"""A mixture of experts: y = Σ weight * expert(x) over the experts that a router chooses, plus any shared expert."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxref.hooks.calls import EXPERT_HIDDEN
from jaxref.hooks.sites import Holds, Site, site
from jaxref.kernels.attention import softcap
from jaxref.kernels.dispatch import Routed, Routes, Shares, for_each_expert, weighted_sum, with_all_experts
from jaxref.kernels.ranking import among_best, best, nan_if_unranked
from jaxref.layers.declaration import Declarations, Layer, Scope, Use, Vectors, Weight, prefixed, weight
from jaxref.layers.feed_forward import FeedForward
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import Norm
from jaxref.weights.matrix import Matrix

SCORINGS: dict[str, Callable[[Array], Array]] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrt_softplus": lambda logits: jnp.sqrt(jax.nn.softplus(logits)),
    "logits": lambda logits: logits,
}


@dataclass(frozen=True)
class ExpertGroups:
    """Only experts of the best `chosen` groups compete. A group scores the sum of its `scored_by` best experts."""

    count: int
    chosen: int
    scored_by: int


@dataclass(frozen=True)
class Experts(Layer):
    count: int
    chosen: int
    expert: FeedForward
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus", "logits"] = "softmax"
    normalise: bool = True
    scale: float = 1.0
    router_bias: bool = False
    selection_bias: bool = False  # moves the choice, but not the weights
    groups: ExpertGroups | None = None
    weigh_input: bool = False  # the routing weight multiplies an expert's input instead of its output
    shared: FeedForward | None = None
    shared_gate: bool = False
    latent: int | None = None  # the width that the routed experts work in, between two projections
    latent_bias: bool = False
    epsilon: float = 0.0  # added to the sum that normalises the weights
    least_sum: float = 0.0  # and a floor under that sum
    router_scale: float = 1.0  # on its logits
    router_softcap: float | None = None
    latent_norms: tuple[Norm, Norm] | None = None  # of what the routed experts read, and of what each one gives

    def apply(self, x: Vectors, state: None, at: Scope) -> tuple[Vectors, None]:
        return self.mix(x, *self.route(x, at), at), None

    def mix(self, x: Vectors, routes: Routes, weights: Shares, at: Scope) -> Vectors:
        factors, shares = (weights, jnp.ones_like(weights)) if self.weigh_input else (None, weights)
        inputs = linear(x, "to_latent", at) if self.latent else x
        within = at.within("expert_", "expert_")
        if self.latent_norms:
            inputs = self.latent_norms[0](inputs, "latent_input_norm", at)
            gains = for_each_expert(at.weights["latent_output_norm"], within.weights["down"], self.count)
            within = replace(within, weights=within.weights | {"output_norm": gains})
        y = _over_routes(self._one_expert, inputs, routes, factors, shares, within)
        if self.latent:
            y = linear(y, "from_latent", at)
        if self.shared:
            shared, _ = self.shared.apply(x, None, at.within("shared_", "shared_"))
            y += shared * jax.nn.sigmoid(linear(x, "shared_weight", at)) if self.shared_gate else shared
        return y

    def _one_expert(self, x: Vectors, at: Scope) -> Vectors:
        y, _ = self.expert.apply(x, None, at)
        return self.latent_norms[1](y, "output_norm", at) if self.latent_norms else y

    def route(self, x: Vectors, at: Scope) -> tuple[Routes, Shares]:
        """Each token's experts, and their weights."""
        logits = at("router", softcap(linear(x, "router", at) * self.router_scale, self.router_softcap))
        scores = SCORINGS[self.scoring](logits)
        routes, merit = self.choose(scores, at)
        routes = at("routes", routes)
        # An expert that does not exist, forced under jit, reads NaN here.
        chosen = jnp.take_along_axis(scores, jnp.where(routes < 0, self.count, routes), axis=-1, mode="fill")
        weights = self.weigh(chosen, routes, scores, at) * self.scale
        return routes.clip(0, self.count - 1), at("route_weights", nan_if_unranked(weights, merit))

    def weigh(self, chosen: Shares, routes: Routes, scores: Float[Array, "batch time experts"], at: Scope) -> Shares:
        """From the scores of the `chosen` experts to their weights."""
        total = chosen.sum(axis=-1, keepdims=True) + self.epsilon
        total = jnp.maximum(total, self.least_sum) if self.least_sum else total
        return chosen / total if self.normalise else chosen

    def choose(self, scores: Float[Array, "batch time experts"], at: Scope) -> tuple[Routes, Array]:
        """The best experts, and what they were ranked by."""
        merit = scores + at.weights["selection_bias"].astype(scores.dtype) if self.selection_bias else scores
        contenders = merit = at("merit", lax.stop_gradient(merit))
        if groups := self.groups:
            members = merit.reshape(*merit.shape[:2], groups.count, -1)
            group_merit = at("group_merit", jnp.take_along_axis(members, best(members, groups.scored_by), -1).sum(-1))
            in_best_group = among_best(group_merit, groups.chosen)[..., None]
            contenders = jnp.where(in_best_group, members, -jnp.inf).reshape(merit.shape)
        return best(at("contenders", contenders), self.chosen), merit

    def declare(self, width: int) -> Declarations:
        count, chosen = self.count, self.chosen
        yield from projection("router", count, width, "ffn_in", bias=self.router_bias, trained=False)
        yield site("router", "the router's logits", experts=count)
        yield from self.declare_choice()
        yield site("routes", "the chosen experts, the best first", Holds.ROUTES, chosen=chosen).given(experts=count)
        yield from self.declare_weighing()
        yield site("route_weights", "the weights of the chosen experts", Holds.ROUTE_WEIGHTS, chosen=chosen)
        if self.latent:
            yield from projection("to_latent", self.latent, width, "ffn_in", bias=self.latent_bias)
        one_expert = [*self.expert.declare(inner := self.latent or width, EXPERT_HIDDEN)]
        if self.latent_norms:
            yield from self.latent_norms[0].declare("latent_input_norm", inner)
            yield self.latent_norms[1].gain("latent_output_norm", inner)
            one_expert += self.latent_norms[1].declare("output_norm", None)
        yield from prefixed(map(self._by_expert, one_expert), "expert_", "expert_")
        if self.latent:
            yield from projection("from_latent", width, self.latent, "experts_out", bias=self.latent_bias)
        if self.shared:
            yield from prefixed(self.shared.declare(width, "shared_hidden"), "shared_", "shared_")
        if self.shared_gate:
            yield from projection("shared_weight", 1, width, "ffn_in", trained=False)

    def declare_weighing(self) -> Declarations:
        return ()

    def declare_choice(self) -> Declarations:
        count, chosen = self.count, self.chosen
        if self.selection_bias:
            yield weight("selection_bias", Use.BIAS, merits=count)
        yield site("merit", "what experts are ranked by", Holds.MERIT, experts=count)
        if groups := self.groups:
            kept = groups.chosen if groups.chosen < groups.count else None
            yield site("group_merit", "what groups are ranked by", Holds.CONTEST, groups=groups.count).given(kept=kept)
        contenders = count // groups.count * groups.chosen if groups else count
        kept = chosen if chosen < contenders else None
        meaning = "the merit, or -inf outside the best groups"
        yield site("contenders", meaning, Holds.CONTEST, experts=count).given(kept=kept)

    def _by_expert(self, declared: Weight | Site) -> Weight | Site:
        """Weights are stacked by expert, and each value after the input has a row for each of a token's routes."""
        if isinstance(declared, Weight):
            shape, axes = (self.count, *declared.shape), ("experts", *declared.axes)
            return replace(declared, shape=shape, axes=axes, sliced=declared.is_matrix)
        if declared.holds is Holds.OPERAND and declared.call != EXPERT_HIDDEN:
            return replace(declared, call="experts_in") if self.latent else declared
        return replace(declared, axes=(*declared.axes[:2], ("chosen", self.chosen), *declared.axes[2:]))


def _over_routes(
    expert: Callable[[Vectors, Scope], Vectors],
    x: Vectors,
    routes: Routes,
    factors: Shares | None,
    shares: Shares,
    at: Scope,
) -> Vectors:
    """Σ share * expert(factor * x). Where a hook wants a value inside it, each product is dispatched by itself."""
    routes = jnp.where(at.span.valid[..., None], routes, -1)
    if at.watched():
        weights = {
            role: Routed(stack, routes, factors) if isinstance(stack, Matrix) else stack[routes]
            for role, stack in zip(at.weights, map(with_all_experts, at.weights.values()), strict=True)
        }
        return (shares[..., None] * expert(x, replace(at, weights=weights))).sum(axis=-2)
    inputs = x if factors is None else x[:, :, None] * factors[..., None]
    return weighted_sum(lambda rows, own: expert(rows, Scope(own, at.span)), inputs, at.weights, routes, shares)
