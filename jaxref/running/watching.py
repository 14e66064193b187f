"""What a user asks to see or to change in a run, from names and patterns to the hooks of each block."""

import difflib
import fnmatch
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxref.errors import InputError
from jaxref.hooks.patches import Capturer, Patch, Patcher, Traced, checked
from jaxref.hooks.scope import Hook
from jaxref.hooks.sites import Holds, Site
from jaxref.running.budget import usable_memory
from jaxref.spec import MainPlace, Place, Spec, tower_places

Hooks = Mapping[str, Patch]
Capture = str | Iterable[str]
WHOLE_COPIES = 3  # that the plain form of a core holds of its largest value


@functools.lru_cache(maxsize=16)
def named_sites(spec: Spec) -> dict[str, tuple[MainPlace, Site]]:
    """Every site of the model's own run under its full name, in the order of computation."""
    first, *head = ((site.name, (None, site)) for site in spec.sites_of(None).values())
    blocks = [(f"{at}.{name}", (at, site)) for at in range(spec.layers) for name, site in spec.sites_of(at).items()]
    return dict([first, *blocks, *head])


@functools.lru_cache(maxsize=16)
def all_sites(spec: Spec) -> dict[str, tuple[Place, Site]]:
    """Those, and then the towers'."""
    towers = {f"{at}.{name}": (at, site) for at in tower_places(spec) for name, site in spec.sites_of(at).items()}
    return {**named_sites(spec), **towers}


def matching(spec: Spec, pattern: Any, tower: str | None = None) -> list[str]:
    """Among the sites of the stack that is run."""
    if not isinstance(pattern, str):
        raise InputError(f"a site is named by text, such as '0.mixer.query' or '*.out', not by {pattern!r}")
    names = [name for name, (place, _) in all_sites(spec).items() if getattr(place, "tower", None) == tower]
    if found := [name for name in names if fnmatch.fnmatchcase(name, pattern)]:
        return found
    nearest = difflib.get_close_matches(pattern.replace("*", "0", 1) if pattern[:2] == "*." else pattern, names, 4, 0)
    raise InputError(
        f"no site matches {pattern!r}. The nearest are {', '.join(nearest)}; jaxref.sites(spec) lists them all"
    )


@dataclass(frozen=True)
class Watch:
    patches: Mapping[str, Patch] = field(default_factory=dict)  # by a site's full name
    captures: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, spec: Spec, hooks: Hooks | None = None, capture: Capture | None = None, tower: str | None = None
    ) -> "Watch":
        """Hooks that match the same site are applied in the order in which they are given."""
        if not isinstance(hooks := {} if hooks is None else hooks, Mapping) or not all(map(callable, hooks.values())):
            raise InputError("hooks must map a site's name, or a pattern, to a function from an array to an array")
        watch = cls()
        for pattern, function in hooks.items():
            watch = watch.then(cls({name: checked(name, function) for name in matching(spec, pattern, tower)}))
        patterns = () if capture is None else capture if isinstance(capture, Iterable) else [capture]
        wanted = {
            name
            for each in ([patterns] if isinstance(patterns, str) else patterns)
            for name in matching(spec, each, tower)
        }
        return replace(watch, captures=tuple(name for name in all_sites(spec) if name in wanted) if wanted else ())

    def __bool__(self) -> bool:
        return bool(self.patches or self.captures)

    @property
    def reaches_head(self) -> bool:
        return any(name == "logits" or name.startswith("head.") for name in (*self.patches, *self.captures))

    def then(self, later: "Watch") -> "Watch":
        def both(first: Patch | None, second: Patch) -> Patch:
            return second if first is None else lambda value: second(first(value))

        patches = {name: both(self.patches.get(name), patch) for name, patch in later.patches.items()}
        return Watch({**self.patches, **patches}, later.captures)

    def through(self, spec: Spec, view: Callable[[Site, Patch, Array], Array]) -> "Watch":
        """`view(site, patch, value)` applies a patch to the value as the user is to see it."""
        sites = all_sites(spec) if self.patches else {}  # a call without hooks need not hash the spec
        return replace(
            self, patches={name: functools.partial(view, sites[name][1], each) for name, each in self.patches.items()}
        )

    def require_memory(self, spec: Spec, batch: int, time: int, keys: int, dtype: np.dtype) -> None:
        sites = all_sites(spec)
        sizes = {
            name: dtype.itemsize * math.prod(sites[name][1].shape(batch, time, keys))
            for name in (*self.patches, *self.captures)
        }
        kept, largest = sum(sizes[name] for name in self.captures), max(sizes, key=sizes.__getitem__)
        if (needed := kept + WHOLE_COPIES * sizes[largest]) > (memory := usable_memory()):
            raise InputError(
                f"these sites are too large for memory: the captures take {kept / 1e9:.3g} GB, and the work "
                f"{needed / 1e9:.3g} GB in all, of {memory / 1e9:.3g} GB. The largest is {largest!r}. "
                "Ask for fewer sites or tokens, or give the state a smaller capacity"
            )

    def trimmed(self, spec: Spec, captured: dict[str, Array], time: int, keys: int) -> dict[str, np.ndarray]:
        """Takes one row's captures to the host, without the padding or the cache's empty rows."""
        shapes = {name: all_sites(spec)[name][1].shape(1, time, keys) for name in self.captures}
        return {
            name: np.array(np.asarray(captured.pop(name))[tuple(map(slice, shape))]) for name, shape in shapes.items()
        }

    def hooks(self, spec: Spec, batch: int, time: int, keys: int, dtype: np.dtype) -> dict[Place, tuple[Hook, Hook]]:
        """For each place that is watched, the hook that patches and the one that captures."""
        self.require_memory(spec, batch, time, keys, dtype)
        sites, found = all_sites(spec), dict[Place, tuple[dict[str, Traced], set[str]]]()
        for name, patch in self.patches.items():
            place, site = sites[name]
            value = jax.ShapeDtypeStruct(
                site.shape(batch, time, keys), np.int32 if site.holds in (Holds.ROUTES, Holds.WINDOW) else dtype
            )
            found.setdefault(place, ({}, set()))[0][site.name] = Traced.of(patch, value)
        for place, site in map(sites.__getitem__, self.captures):
            found.setdefault(place, ({}, set()))[1].add(site.name)
        return {place: (Patcher(patches), Capturer(frozenset(names))) for place, (patches, names) in found.items()}
