"""An engine's values at named sites, as rows of positions."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.boundary.arrays import as_numpy
from jaxref.diagnosis.dumps.padding import Padding
from jaxref.diagnosis.dumps.values import UNITS, Values, as_floats
from jaxref.errors import InputError, UnsupportedError
from jaxref.hooks.sites import Holds, Site
from jaxref.running.watching import matching, named_sites
from jaxref.spec import MainPlace, Spec

MASKED = -1e30  # engines mask with -inf, or with the lowest finite number


def stream_after(layer: MainPlace) -> str:
    """The name of a block's output."""
    return f"{layer}.out"


def normed_stream(spec: Spec) -> str:
    """The name of what the head reads."""
    return next(name for name, site in spec.sites_of(None).items() if site.holds is Holds.NORMED)


def as_sites(spec: Spec, given: Any, padding: Padding) -> dict[str, Values]:
    if not isinstance(given, Mapping):
        raise InputError(f"sites must map a site's name to an array, and is a {type(given).__name__}")
    declared = named_sites(spec)
    for name in given:
        if name not in declared:
            raise InputError(f"sites are given one by one, such as {matching(spec, name)[0]!r}, and not as {name!r}")
    return {name: at_site(name, declared[name][1], given[name], padding) for name in declared if name in given}


def row_shape(site: Site, keys: int) -> tuple[int, ...]:
    """Of one position's values."""
    shape = site.shape(1, 1, keys)
    return tuple(size for axis, size in enumerate(shape) if axis not in (0, site.time_axis))


def at_site(name: str, site: Site, given: Any, padding: Padding) -> Values:
    if site.holds is Holds.WINDOW:
        raise UnsupportedError(f"{name!r} is a setting, and not a value that an engine computes: leave it out")
    array = _routes(name, site, given) if site.holds is Holds.ROUTES else as_floats(name, given)
    array, time = padding.removed(name, _by_position(name, site, array, padding.time)), padding.length
    if site.axes[-1][1] is None and array.ndim > 1:
        if padding.start and site.axes[-1][0] != "keys":
            raise UnsupportedError(f"{name} is by groups of keys, which padding on the left moves: leave it out")
        array = array[..., padding.start :][..., : row_shape(site, time)[-1]]
    values = Values(array.reshape(len(array), -1), UNITS[array.dtype.name]).rows()
    if site.holds in (Holds.SCORES, Holds.INDEX_SCORES, Holds.CONTEST):
        known = ~(values.array < MASKED).reshape(array.shape)
        if site.holds is Holds.SCORES:  # an engine need not compute the scores of later keys
            known &= np.arange(time) <= np.arange(time - len(array), time).reshape(-1, *[1] * (array.ndim - 1))
        flat = known.reshape(len(array), -1)
        return replace(values, array=np.where(flat, values.array, 0), known=flat)
    return values


def _routes(name: str, site: Site, given: Any) -> np.ndarray:
    routes = as_numpy(name, given)
    if routes.dtype.kind not in "iu" or not routes.size or routes.min() < 0 or routes.max() >= site.experts:
        raise InputError(f"{name} must be the numbers of experts, from 0 to {site.experts - 1}")
    return routes.astype(np.float64)


def _by_position(name: str, site: Site, array: np.ndarray, time: int) -> np.ndarray:
    """[positions, ...], from the site's own layout, with or without its batch axis. Heads may lie side by side."""
    row, axis = row_shape(site, time), site.time_axis - 1
    for each in (array[0], array) if array.ndim > 1 and len(array) == 1 else (array,):
        if each.ndim <= axis or not 0 < each.shape[axis] <= time:
            continue
        each = np.moveaxis(each, axis, 0)
        if site.axes[-1][1] is None and each.ndim > 1:  # keys up to a cache's capacity
            each = each[..., : row[-1]]
        if each.shape[1:] in (row, (math.prod(row),)):
            return each.reshape(len(each), *row)
    axes = ", ".join(f"{label} {size}" if size else label for label, size in site.axes[1:])
    raise InputError(f"{name} must be [{axes}] for at most {time} positions, and has the shape {list(array.shape)}")
