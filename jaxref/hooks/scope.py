"""The one place where a layer meets whatever watches or changes a run.

A layer calls `at("query", queries)`, and goes on with what comes back. Without a hook, that compiles to nothing.
"""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxref.hooks.sites import Site
from jaxref.kernels.attention.late_cache import LateCache
from jaxref.kernels.span import Span
from jaxref.weights.matrix import Weights

Record = OrderedDict[str, Any]  # what the hooks of one block hand back, in the order of computation


class Hook(struct.PyTreeNode):
    """A pytree, so that what varies between runs is data and compiles nothing."""

    # Whether it treats each element alone. A fast form may then show it a tile at a time, and else is not used.
    by_tile: ClassVar[bool] = True

    def wants(self, site: Site) -> bool:
        raise NotImplementedError

    def __call__(self, site: Site, value: Array, at: "Scope", **context: Any) -> Array:
        raise NotImplementedError

    def rewritten(self, part: Any, weights: Weights) -> tuple[Any, Weights]:
        """The block or head to run, and its weights."""
        return part, weights

    def late_cache(self, at: "Scope") -> LateCache | None:
        return None


class Numbered(Hook):
    """Tells a block its number, where its own layers have no need of that."""

    layer: Any

    def wants(self, site: Site) -> bool:
        return False


@dataclass(frozen=True)
class Scope:
    """A layer's view of one call: its weights, the tokens, and its sites. It lives for one trace of one block."""

    weights: Weights
    span: Span
    hooks: tuple[Hook, ...] = ()
    sites: Mapping[str, Site] = field(default_factory=dict)  # of the whole block
    layer: Array | None = None  # its number
    shared: dict[str, Any] = field(default_factory=dict)  # what layers leave for later ones
    prefix: str = ""
    passed: dict[str, Array] = field(default_factory=dict)  # each value so far, for hooks that look back
    memo: dict[Any, Any] = field(default_factory=dict)  # for a hook's own use
    record: Record = field(default_factory=OrderedDict)

    def __call__(self, name: str, value: Array, **context: Any) -> Array:
        """`value`, after every hook that wants it. `context` is what it was made from, for hooks that make it anew."""
        if not self.hooks:
            return value
        site = self.sites[self.prefix + name]
        for hook in self.hooks:
            value = hook(site, value, self, **context) if hook.wants(site) else value
        self.passed[site.name] = value
        return value

    def constant(self, name: str, value: int) -> int | Array:
        """A setting as a site. It stays a plain number, which a fast form can plan by, unless a hook wants it."""
        return self(name, jnp.full(self.span.tokens.shape, value, jnp.int32)) if self.watched(name) else value

    def within(self, sites: str, roles: str = "") -> "Scope":
        """The scope of a part whose sites, and whose weights' roles, begin with these prefixes."""
        weights = {role.removeprefix(roles): weight for role, weight in self.weights.items() if role.startswith(roles)}
        return replace(self, prefix=self.prefix + sites, weights=weights)

    def watched(self, *names: str) -> bool:
        """Whether a hook wants any of these sites, or without names, any site in this scope."""
        full = [self.prefix + name for name in names] or [name for name in self.sites if name.startswith(self.prefix)]
        return any(hook.wants(self.sites[name]) for hook in self.hooks for name in full if name in self.sites)

    @property
    def late_cache(self) -> LateCache | None:
        return next(filter(None, (hook.late_cache(self) for hook in self.hooks)), None)

    @property
    def by_tile(self) -> "Scope":
        """The scope inside a fast form's loop."""
        return replace(self, hooks=tuple(hook for hook in self.hooks if hook.by_tile), passed={})

    @property
    def whole(self) -> "Scope":
        """The scope of the other hooks, which need a site's whole value at once."""
        return replace(self, hooks=tuple(hook for hook in self.hooks if not hook.by_tile))
