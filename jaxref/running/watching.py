"""What a user asks to see or to change in a run, from names and patterns to the hooks of each block."""

import difflib
import fnmatch
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxref.errors import InputError
from jaxref.hooks.context import as_edit
from jaxref.hooks.patches import MASK, Capturer, Earlier, Edit, Look, Patch, Patcher, Traced
from jaxref.hooks.sites import Holds, Site
from jaxref.running.budget import usable_memory
from jaxref.spec import ENDS, VISION, MainPlace, Place, Spec, tower_places

Hooks = Mapping[str, Callable[..., Any]]
Capture = str | Iterable[str]
Towers = str | tuple[str, ...] | None  # those that are run. None is the model's own stack
MERGERS = f"{VISION}.deepstack.", f"{VISION}.merger."  # how the names of their sites begin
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
    places = sorted(tower_places(spec, vision=True), key=lambda at: at != (VISION, ENDS))
    towers = {f"{at}.{name}": (at, site) for at in places for name, site in spec.sites_of(at).items()}
    towers |= {name: towers.pop(name) for name in list(towers) if name.startswith(MERGERS)}  # which come last
    return {**named_sites(spec), **towers}


def matching(spec: Spec, pattern: Any, tower: Towers = None) -> list[str]:
    """Among the sites of the stack that is run."""
    if not isinstance(pattern, str):
        raise InputError(f"a site is named by text, such as '0.mixer.query' or '*.out', not by {pattern!r}")
    towers = tower if isinstance(tower, tuple) else (tower,)
    names = [name for name, (place, _) in all_sites(spec).items() if getattr(place, "tower", None) in towers]
    if found := [name for name in names if fnmatch.fnmatchcase(name, pattern)]:
        return found
    nearest = difflib.get_close_matches(pattern.replace("*", "0", 1) if pattern[:2] == "*." else pattern, names, 4, 0)
    raise InputError(
        f"no site matches {pattern!r}. The nearest are {', '.join(nearest)}; jaxref.sites(spec) lists them all"
    )


def _earlier(spec: Spec, hooked: str, tower: Towers, asked: Any) -> str:
    """The full name of a site that the hook on another asks for. One in the same layer needs no number."""
    sites = all_sites(spec)
    name = own if (own := f"{sites[hooked][0]}.{asked}") in sites else asked
    if matching(spec, name, tower) != [name]:
        raise InputError(f"the hook on {hooked!r} must ask for one site by its name, not for the pattern {asked!r}")
    if name == hooked or next(each for each in sites if each in (name, hooked)) == hooked:
        raise InputError(f"the hook on {hooked!r} asks for {name!r}, which is not computed before it")
    if hooked.startswith(MERGERS) and not name.startswith(hooked[: hooked.index(".", len(VISION) + 1)]):
        raise InputError(f"the hook on {hooked!r} asks for {name!r}, which has a row for each patch, not each token")
    return name


class CallHooks(NamedTuple):
    """A watch, as it was traced for the shapes of one call."""

    patchers: dict[Place, Patcher]
    capturers: dict[Place, Capturer]
    handed_on: frozenset[str]  # the sites that a hook reads from a later block, or from the head


@dataclass(frozen=True)
class Watch:
    patches: Mapping[str, Edit] = field(default_factory=dict)  # by a site's full name
    captures: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, spec: Spec, hooks: Hooks | None = None, capture: Capture | None = None, tower: Towers = None
    ) -> "Watch":
        """Hooks that match the same site are applied in the order in which they are given."""
        if not isinstance(hooks := {} if hooks is None else hooks, Mapping) or not all(map(callable, hooks.values())):
            raise InputError("hooks must map a site's name, or a pattern, to a function from an array to an array")

        def edit(name: str, function: Callable[..., Any]) -> Edit:
            place: Any = all_sites(spec)[name][0]
            layer = None if (number := getattr(place, "layer", place)) == ENDS else number
            own = VISION if name.startswith(VISION) else tower
            return as_edit(function, name, layer, functools.partial(_earlier, spec, name, own))

        def found(pattern: Any) -> list[str]:
            """A pattern reaches the vision tower only if it begins with its name."""
            has_tower = tower is None and spec.vision and spec.vision.tower
            return matching(spec, pattern, VISION if has_tower and str(pattern).startswith(VISION) else tower)

        watch = cls()
        for pattern, function in hooks.items():
            watch = watch.then(cls({name: edit(name, function) for name in found(pattern)}))
        patterns = () if capture is None else capture if isinstance(capture, Iterable) else [capture]
        wanted = {name for each in ([patterns] if isinstance(patterns, str) else patterns) for name in found(each)}
        return replace(watch, captures=tuple(name for name in all_sites(spec) if name in wanted) if wanted else ())

    def __bool__(self) -> bool:
        return bool(self.patches or self.captures)

    @property
    def reaches_head(self) -> bool:
        return any(name == "logits" or name.startswith("head.") for name in (*self.patches, *self.captures))

    def only(self, keeps: Callable[[str], bool]) -> "Watch":
        patches = {name: patch for name, patch in self.patches.items() if keeps(name)}
        return replace(self, patches=patches, captures=tuple(filter(keeps, self.captures)))

    @property
    def in_tower(self) -> "Watch":
        return self.only(lambda name: name.startswith(VISION))

    @property
    def in_text(self) -> "Watch":
        return self.only(lambda name: not name.startswith(VISION))

    def then(self, later: "Watch") -> "Watch":
        def both(first: Edit | None, second: Edit) -> Edit:
            return second if first is None else lambda value, look: second(first(value, look), look)

        patches = {name: both(self.patches.get(name), patch) for name, patch in later.patches.items()}
        return Watch({**self.patches, **patches}, later.captures)

    def through(self, spec: Spec, view: Callable[[Site, Patch, Array], Array]) -> "Watch":
        """`view(site, patch, value)` applies a patch to the value as the user is to see it."""
        sites = all_sites(spec) if self.patches else {}  # a call without hooks need not hash the spec

        def shown(look: Look, name: str) -> Array:
            seen: list[Array] = []

            def keep(value: Array) -> Array:
                seen.append(value)
                return value

            view(MASK if name == MASK.name else sites[name][1], keep, look(name))
            return seen[0]

        def viewed(site: Site, edit: Edit, value: Array, look: Look) -> Array:
            return view(site, lambda seen: edit(seen, functools.partial(shown, look)), value)

        patches = {name: functools.partial(viewed, sites[name][1], each) for name, each in self.in_text.patches.items()}
        return replace(self, patches={**self.patches, **patches})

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
        shapes = {name: all_sites(spec)[name][1].shape(1, time, keys) for name in self.in_text.captures}
        return self.without_images(spec) | {
            name: np.array(np.asarray(captured.pop(name))[tuple(map(slice, shape))]) for name, shape in shapes.items()
        }

    def without_images(self, spec: Spec) -> dict[str, np.ndarray]:
        """The captures in the vision tower, which then has no patches."""
        return {name: np.zeros(all_sites(spec)[name][1].shape(1, 0, 0)) for name in self.in_tower.captures}

    def hooks(self, spec: Spec, batch: int, time: int, keys: int, dtype: np.dtype) -> CallHooks:
        """What a hook reads is captured for it."""
        sites = all_sites(spec)

        def outline(name: str) -> jax.ShapeDtypeStruct:
            if name == MASK.name:
                return jax.ShapeDtypeStruct((batch, time), bool)
            whole = (site := sites[name][1]).holds in (Holds.ROUTES, Holds.WINDOW)
            return jax.ShapeDtypeStruct(site.shape(batch, time, keys), np.int32 if whole else dtype)

        self.require_memory(spec, batch, time, keys, dtype)
        patchers, read, handed_on = dict[Place, Patcher](), list[str](), set[str]()
        for name, edit in self.patches.items():
            (place, site), (traced, asked) = sites[name], _traced(name, edit, outline)
            read += (others := [each for each in asked if each != MASK.name])
            near = {each: sites[each][1].name for each in others if place is not None and sites[each][0] == place}
            handed_on |= {*others} - {*near}
            patcher = patchers.setdefault(place, Patcher({}, {}))
            patcher.patches[site.name] = traced
            patcher.reads[site.name] = [Earlier(near.get(each, each)) for each in asked]
        kept, names = replace(self, captures=tuple({*self.captures, *read})), dict[Place, set[str]]()
        if read:
            kept.require_memory(spec, batch, time, keys, dtype)
        for place, site in map(sites.__getitem__, kept.captures):
            names.setdefault(place, set()).add(site.name)
        return CallHooks(patchers, {at: Capturer(frozenset(own)) for at, own in names.items()}, frozenset(handed_on))


def _traced(name: str, edit: Edit, outline: Callable[[str], jax.ShapeDtypeStruct]) -> tuple[Traced, list[str]]:
    """With the names of what it reads. Only a trace can tell those, so a hook that reads any is traced again."""
    asked: list[str] = []

    def with_arguments(value: Array, *earlier: Array) -> Array:
        def look(other: str) -> Array:
            if other not in asked:
                asked.append(other)
            if (index := asked.index(other)) < len(earlier):
                return earlier[index]
            return jnp.broadcast_to(value.sum().astype(outline(other).dtype), outline(other).shape)

        return edit(value, look)

    while True:
        known = len(asked)
        try:
            traced = Traced.of(with_arguments, *map(outline, (name, *asked)))
            # JAX notices a tracer that has outlived its trace only when an operation meets it.
            jax.lax.optimization_barrier([each for each in traced.constants if isinstance(each, Tracer)])
        except jax.errors.UnexpectedTracerError:
            raise InputError(
                f"the hook on {name!r} uses a value that was saved while another function was traced. To read an "
                "earlier site, give the hook a second argument, as in lambda x, at: x + at['ffn.in']"
            ) from None
        if len(asked) == known:
            return traced, asked
