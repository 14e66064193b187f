"""The hook that moves any scale or numeric setting of a model a little, and the directions in which it can."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxref.diagnosis.engine.faults import takes_a_factor
from jaxref.hooks.scope import Hook, Scope
from jaxref.hooks.sites import Holds, Site
from jaxref.kernels.attention import softcap
from jaxref.spec import MainPlace, Spec
from jaxref.weights.matrix import Matrix, Weights, with_bits

Setting = Literal["scale", "weight", "epsilon", "softcap", "rope's frequencies", "rope's base"]


class Knob(NamedTuple):
    """Something in one place that can be multiplied by a factor."""

    name: str  # of a site, or of a weight that is not a matrix
    setting: Setting
    terms: tuple[int, ...] | None = None  # the shape of its independent parts, if those are not the tokens
    members: int = 1  # heads or experts, each of which can have a factor of its own


class Direction(NamedTuple):
    """A knob, turned alike in some places."""

    places: tuple[MainPlace, ...]
    knob: Knob
    member: int | None = None


def knobs_of(spec: Spec, place: MainPlace) -> Iterator[Knob]:
    weights, router = spec.weights_of(place), spec.site_that(Holds.ROUTES, place)
    for site in spec.sites_of(place).values():
        sizes = dict(site.axes[2:])
        if site.softcap is not None:
            yield Knob(site.name, "softcap", ())
        if site.time_axis != 1 or not all(sizes.values()):
            continue
        # A matrix is scaled by scaling what it reads. What it gives is the same knob, unless it has a bias.
        if takes_a_factor(site) and (site.holds is not Holds.OPERAND or f"{site.role}_bias" in weights):
            yield Knob(
                site.name, "scale", None, router.experts if router and site.by_route else sizes.get("heads") or 1
            )
        if site.holds is Holds.VARIANCE and site.epsilon:
            yield Knob(site.name, "epsilon")
        if site.holds is Holds.ANGLE:  # only differences between tokens' angles count, so the pairs are the terms
            yield Knob(site.name, "rope's frequencies", (site.width,))
            yield Knob(site.name, "rope's base", (site.width,))
    yield from (Knob(each.name, "weight", each.shape) for each in weights.values() if not each.is_matrix)


class Nudges(Hook):
    """Each knob's factor is 1 plus its change. With a change for each term, the gradient shows each term's part."""

    knobs: tuple[Knob, ...] = struct.field(pytree_node=False)
    context: int = struct.field(pytree_node=False)  # by which LongRope chooses
    changes: tuple[Array | np.ndarray, ...]  # for each knob: [batch, time, members], or in the shape of its terms

    @classmethod
    def none(cls, spec: Spec, place: MainPlace, context: int, tokens: tuple[int, ...] = (1, 1)) -> "Nudges":
        knobs = tuple(knobs_of(spec, place))
        shapes = ((*tokens, each.members) if each.terms is None else each.terms for each in knobs)
        return cls(knobs, context, tuple(map(np.zeros, shapes)))

    def turned(self, knob: Knob, change: float, member: int | None = None) -> "Nudges":
        changes, at = list(self.changes), self.knobs.index(knob)
        changes[at] = np.array(changes[at])
        changes[at][... if member is None else (..., member)] = change
        return self.replace(changes=tuple(changes))

    def rewritten(self, part: Any, weights: Weights) -> tuple[Any, Weights]:
        pairs = zip(self.knobs, self.changes, strict=True)
        own = {knob.name: change for knob, change in pairs if knob.setting == "weight"}
        return part, weights | {role: weights[role].astype(each.dtype) * (1 + each) for role, each in own.items()}

    def wants(self, site: Site) -> bool:
        # Attention's fused kernels have no batched gradient, and wanting the scores keeps them out.
        return site.holds is Holds.SCORES or any(knob.name == site.name for knob in self.knobs)

    def __call__(self, site: Site, value: Array, at: Scope, **context: Any) -> Array:
        for knob, change in zip(self.knobs, self.changes, strict=True):
            if knob.name != site.name:
                continue
            match knob.setting:
                case "softcap":
                    value = softcap(context["uncapped"], (site.softcap or 0) * (1 + change))
                case "scale":
                    value += value * _spread(change, site, at)
                case "epsilon":
                    value += (site.epsilon or 0) * _spread(change, site, at)
                case "rope's frequencies" | "rope's base":
                    powers = -np.arange(site.width) / site.width if knob.setting == "rope's base" else 1
                    turn = site.rope.frequencies(self.context) * jnp.expm1(powers * jnp.log1p(change))
                    value += (at.span.positions[..., None] * turn).astype(value.dtype)
        return value


def _spread(change: Any, site: Site, at: Scope) -> Array:
    """From [batch, time, members] to the site's own axes."""
    names = [name for name, _ in site.axes[2:]]
    member = "chosen" if site.by_route else "heads"
    if site.by_route and change.shape[-1] > 1:
        (routes,) = (values for name, values in at.passed.items() if at.sites[name].holds is Holds.ROUTES)
        change = jnp.take_along_axis(change, routes, axis=-1, mode="clip")
    return change.reshape(*change.shape[:2], *(change.shape[-1] if name == member else 1 for name in names))


class NarrowWeights(Hook):
    """Weights as an engine holds them that has fewer significant bits than the checkpoint."""

    bits: int = struct.field(pytree_node=False)
    matrices: bool = struct.field(pytree_node=False)  # or else the other weights
    vectors: dict[str, tuple[bool, float]]  # whether each is rounded, and what the engine adds to it first

    def rewritten(self, part: Any, weights: Weights) -> tuple[Any, Weights]:
        if self.matrices:
            return part, {
                role: each.replace(bits=self.bits) if isinstance(each, Matrix) else each
                for role, each in weights.items()
            }
        weights = dict(weights)
        for role, (rounded, offset) in self.vectors.items():
            wide = weights[role].astype(np.float64) + offset
            weights[role] = weights[role] + jnp.where(rounded, with_bits(wide, self.bits) - wide, 0)
        return part, weights

    def wants(self, site: Site) -> bool:
        return False
