"""Checks, before it is run, that a flip names a decision which the model makes under the given modes."""

from typing import Any

import numpy as np

from jaxref.errors import InputError
from jaxref.hooks.calls import Call, RoundingCall, RoutingCall, name_and_expert
from jaxref.hooks.choosing import cache_rounding, keeper_of_cache, operand_rounding
from jaxref.hooks.modes import Arithmetic
from jaxref.hooks.sites import Holds, Site
from jaxref.loading.checkpoint import Checkpoint
from jaxref.model import Model
from jaxref.spec import Place


def check_flip(weights: Model | Checkpoint, arithmetic: Arithmetic, call: Call) -> None:
    spec = weights.spec

    def weight_of(place: Place, role: str) -> Any:
        """Or its `TensorInfo`, which says as much of roundings."""
        if isinstance(weights, Model):
            return weights.weights_of(place)[role]
        return weights.source.info(weights.layout.of(place)[role].names[0])

    if not isinstance(call, RoundingCall | RoutingCall):
        raise InputError(f"only a RoundingCall or a RoutingCall can be flipped, not {call!r}")

    def refuse(reason: str) -> InputError:
        return InputError(f"cannot flip {call}: {reason}")

    numbers = [call.layer, call.position] + ([call.element, call.word] if isinstance(call, RoundingCall) else [])
    if not all(isinstance(n, int | np.integer) and not isinstance(n, bool) and 0 <= n < 1 << 31 for n in numbers):
        raise refuse("its layer, position, element and word must be whole numbers from 0")
    if call.layer > spec.layers:
        raise refuse(f"the model has {spec.layers} layers")
    place = None if call.layer == spec.layers else call.layer
    if isinstance(call, RoutingCall):
        if not (contest := spec.site_that(Holds.CONTEST, place)) or contest.kept is None:
            raise refuse("that layer passes over no expert")
        return

    name, expert = name_and_expert(call.site)
    if name not in spec.calls:
        raise InputError(f"there is no site {call.site!r}; the sites are {', '.join(spec.calls)}")
    sites = [site for site in spec.sites_of(place).values() if site.call == name and site.holds is not Holds.PRODUCT]
    if not sites or expert not in (range(spec.routers[place].experts) if sites[0].by_route else [None]):
        raise refuse("that layer has no such site. An expert's own is named with its number, as 'expert_hidden.3'")
    if call.element >= (width := sites[0].width):
        raise refuse(f"that site has {width} elements")

    def words_of(site: Site) -> tuple[int, ...]:
        if site.holds is Holds.CACHED:
            roles = spec.weights_of(place)
            rounding = cache_rounding(arithmetic, site, keeper_of_cache(weight_of(place, role) for role in roles))
        else:
            rounding = operand_rounding(arithmetic, site, weight_of(place, str(site.role)))
        return rounding.words if rounding else ()

    if call.word not in (words := sorted({word for site in sites for word in words_of(site)})):
        raise refuse(f"under {arithmetic} that site has " + (f"only the words {words}" if words else "no decisions"))
