"""The features of a model that act only on some sequences, and which of them a sequence has left idle."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxref.errors import UnsupportedError
from jaxref.hooks.sites import Feature, Holds, Site
from jaxref.kernels.attention import UNLIMITED
from jaxref.spec import Spec
from jaxref.state import require_positions

EXPERTS = "experts"


class Seen(NamedTuple):
    """Some of one layer's sites, and the rows of a sequence at which a mistake in them would have shown."""

    layer: int
    sites: Iterable[Site]
    rows: np.ndarray
    routes: np.ndarray | None = None  # of every row, if the layer has experts


def most_tokens(spec: Spec) -> int:
    """That the model is meant to read, and that jaxref can."""
    return min(
        filter(
            None, (spec.trained_context, spec.learned_positions, spec.limit.tokens if spec.limit else None, UNLIMITED)
        )
    )


def features_of(spec: Spec) -> list[Feature]:
    """Without those that no sequence reaches, such as a window that is longer than the context."""
    declared = (feature for site in _sites(spec) for feature in site.features)
    return [feature for feature in dict.fromkeys(declared) if feature.after < most_tokens(spec)]


def not_exercised(spec: Spec, seen: Iterable[Seen], context: int, origin: int = 0) -> tuple[str, ...]:
    """An engine could lack these, and give the same values. The sequence's first position is `origin`."""
    idle = features_of(spec)
    unvisited = {layer: set(range(site.experts)) for layer, site in spec.routers.items()}
    for layer, sites, rows, routes in seen:
        for site in sites if len(rows) else ():
            idle = [each for each in idle if not (each in site.features and each.acts(rows.max(), origin, context))]
            if site.by_route and site.holds is Holds.PRODUCT and routes is not None:
                unvisited[layer] -= set(routes[rows].flat)
    return (*dict.fromkeys(each.name for each in idle), *[EXPERTS] * any(unvisited.values()))


def not_exercised_by(spec: Spec, time: int, routes: Mapping[int, np.ndarray]) -> tuple[str, ...]:
    """For so many tokens from position 0, all of whose logits are compared."""
    seen = (Seen(at, spec.sites_of(at).values(), np.arange(time), routes.get(at)) for at in range(spec.layers))
    return not_exercised(spec, seen, time)


def require_origin(spec: Spec, origin: int, time: int) -> None:
    """That so many tokens can begin at this position, with nothing before them."""
    require_positions(spec, origin + time)
    if origin % (size := math.lcm(*(site.group_size for site in _sites(spec)))):
        raise UnsupportedError(
            f"this model takes its keys in groups, and a sequence that starts at position {origin} would cut one: "
            f"start position_ids at a multiple of {size}"
        )


def _sites(spec: Spec) -> Iterator[Site]:
    return (site for layer in range(spec.layers) for site in spec.sites_of(layer).values())
