"""The hook that makes a block or an end wrong on purpose. Most faults are data, so trying one compiles nothing."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxref.diagnosis.engine.costly_faults import Misreading, Narrowing, relaid, renumbered, variance_by_shard
from jaxref.diagnosis.engine.leftovers import Leftovers
from jaxref.diagnosis.engine.noise import error_at
from jaxref.hooks.scope import Hook, Scope
from jaxref.hooks.sites import Holds, Site
from jaxref.kernels.attention import UNLIMITED, softcap
from jaxref.kernels.convolution import causal_convolution
from jaxref.kernels.span import Span
from jaxref.layers.declaration import Use, Weight
from jaxref.layers.rope import Rope
from jaxref.spec import MainPlace, Spec
from jaxref.weights.matrix import Weights

EDITED = (Use.GAIN, Use.BIAS, Use.SINKS)
SCALED = (
    *(Holds.VALUES, Holds.OPERAND, Holds.PRODUCT, Holds.QUERY, Holds.CACHED, Holds.LOG_DECAY),
    *(Holds.NORMED, Holds.ROUTE_WEIGHTS, Holds.CONVOLVED, Holds.RECALLED, Holds.UPDATE, Holds.STREAM, Holds.LOGITS),
)
FORGETTING = -100.0  # a log decay that leaves nothing of a memory


def takes_a_factor(site: Site) -> bool:
    """A value with an axis that grows with the keys exists only in attention's plain form."""
    return site.holds in SCALED and all(size for name, size in site.axes if name not in ("batch", "time"))


class Faults(Hook):
    """`Faults.none` changes nothing. A setting is None where the place has no site that it could act on."""

    part: Any = struct.field(pytree_node=False)  # a Block or the Ends, for the changes that need a new program
    declared: tuple[Weight, ...] = struct.field(pytree_node=False)  # the gains, biases and sinks
    own_epsilon: float | None = struct.field(pytree_node=False)  # norms with another one keep theirs
    rope: Rope | None = struct.field(pytree_node=False)
    context: int = struct.field(pytree_node=False)  # by which LongRope chooses: 0, or more than any limit
    epsilon: float | None
    vectors: np.ndarray  # for each of the declared: a factor, and then a term
    factors: np.ndarray  # for each site
    expert: int | None  # the one whose values the factors act on, or -1 for all
    softcap: float | None
    window: int | None
    frequencies: np.ndarray | None  # rope's, before `rope_changes_at` and from there on
    memory_lost_at: int | None
    ring_lost_at: int | None
    rope_changes_at: int = UNLIMITED
    offset: int = 0  # added to the positions that rope sees from there on
    # Each of the rest compiles a program of its own.
    axis_of_pair: np.ndarray | None = None  # by which each pair of rope turns in an image, or -1 for the token's count
    narrowing: Narrowing | None = None
    misreading: Misreading | None = None
    expert_orders: dict[str, np.ndarray] | None = None  # for each stack of weights, the member that an expert gets
    row_orders: dict[tuple[str, ...], np.ndarray] | None = None  # for the products of matrices that are fused
    norm_shards: dict[str, np.ndarray] | None = None  # for mean squares: how many shards, and a factor on each one's
    leftovers: Leftovers | None = None

    @classmethod
    def none(cls, spec: Spec, place: MainPlace, context: int) -> "Faults":
        def setting(name: str, *holds: Holds) -> Any:
            return next((getattr(site, name) for each in holds if (site := spec.site_that(each, place))), None)

        def where(holds: Holds, value: Any) -> Any:
            return value if spec.site_that(holds, place) else None

        sites, rope = spec.sites_of(place).values(), setting("rope", Holds.ANGLE)
        epsilon = next((float(site.epsilon) for site in sites if site.epsilon is not None), None)
        declared = tuple(each for each in spec.weights_of(place).values() if each.use in EDITED)
        context = UNLIMITED * (context > (spec.short_context or context))
        cap = setting("softcap", Holds.SCORES, Holds.LOGITS)
        return cls(
            *(spec.part(place), declared, epsilon, rope, context, epsilon),
            vectors=np.tile([1.0, 0.0], (len(declared), 1)),
            factors=np.ones(len(sites)),
            expert=where(Holds.ROUTES, -1),
            softcap=cap and float(cap),
            window=setting("window", Holds.WINDOW),
            frequencies=rope and np.stack([rope.frequencies(context)] * 2),
            memory_lost_at=where(Holds.LOG_DECAY, UNLIMITED),
            ring_lost_at=where(Holds.CONVOLVED, UNLIMITED),
        )

    def rewritten(self, part: Any, weights: Weights) -> tuple[Any, Weights]:
        weights = dict(weights)
        for number, each in enumerate(self.declared):
            values = weights[each.name].astype(self.vectors.dtype) * self.vectors[number, 0] + self.vectors[number, 1]
            weights[each.name] = self.narrowing.vector(number, each, values) if self.narrowing else values
        for role, order in (self.expert_orders or {}).items():
            weights[role] = renumbered(weights[role], order)
        return self.part, weights

    def wants(self, site: Site) -> bool:
        return error_at(site) is not None or takes_a_factor(site) or site.holds in (Holds.VARIANCE, Holds.WINDOW)

    def __call__(self, site: Site, value: Array, at: Scope, **context: Any) -> Array:
        value, number = self._made_anew(site, value, at, context), list(at.sites).index(site.name)
        if takes_a_factor(site):
            value *= self._factor(site, self.factors[number], at)
        value = self.leftovers.added_to(site, value, at, context) if self.leftovers else value
        value = self.narrowing.value(number, site, value, context) if self.narrowing else value
        if self.norm_shards and site.name in self.norm_shards:
            return variance_by_shard(value, context["inputs"], *self.norm_shards[site.name])
        return value

    def _made_anew(self, site: Site, value: Array, at: Scope, context: dict[str, Any]) -> Array:
        slots = at.span.slots[..., None]
        match site.holds:
            case Holds.VARIANCE if self.epsilon is not None and site.epsilon == self.own_epsilon:
                return value + (self.epsilon - (site.epsilon or 0))
            case Holds.ANGLE if self.frequencies is not None:
                later, positions = slots >= self.rope_changes_at, at.span.positions[..., None] + self._shifts(at.span)
                counted = jnp.where(later, positions + self.offset, positions).astype(value.dtype)
                counted = self.narrowing.positions(counted) if self.narrowing else counted
                return counted * jnp.where(later, self.frequencies[1], self.frequencies[0])
            case Holds.WINDOW:
                return jnp.full_like(value, self.window)  # type: ignore[arg-type]
            case Holds.SCORES | Holds.LOGITS if self.softcap is not None:
                return softcap(context["uncapped"], self.softcap)
            case Holds.ATTENDED if self.misreading and "operands" in context:
                return self.misreading.attended(value, at, context["operands"])
            case Holds.PRODUCT if self.row_orders:
                return relaid(site, value, at, self.row_orders)
            case Holds.LOG_DECAY:
                return jnp.where(slots == self.memory_lost_at, FORGETTING, value)
            case Holds.CONVOLVED if self.ring_lost_at is not None:
                later, taps = slots >= self.ring_lost_at, context["taps"]
                ring = jnp.zeros((len(value), taps.shape[1] - 1, len(taps)), value.dtype)
                inputs = jnp.where(later, 0, context["inputs"])
                remembered, _ = causal_convolution(inputs, taps, ring, at.span.lengths)
                return jnp.where(later, value - remembered, value)
        return value

    def _shifts(self, span: Span) -> Any:
        if self.axis_of_pair is None or span.sight is None or span.sight.shifts is None:
            return span.pair_shifts
        return jnp.where(self.axis_of_pair < 0, 0, jnp.take(span.sight.shifts, self.axis_of_pair, axis=-1))

    def _factor(self, site: Site, factor: Array, at: Scope) -> Array:
        if self.expert is None or not site.by_route:
            return factor
        (routes,) = (values for name, values in at.passed.items() if at.sites[name].holds is Holds.ROUTES)
        factors = jnp.where((self.expert < 0) | (routes == self.expert), factor, 1)
        return factors.reshape(*routes.shape, *[1] * (len(site.axes) - routes.ndim))
