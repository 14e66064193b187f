"""How a run computes, and what it keeps."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax import Array

from jaxref.errors import UnsupportedError
from jaxref.hooks.arithmetic import Rounder
from jaxref.hooks.calls import FlipTable
from jaxref.hooks.modes import EXACT, Arithmetic
from jaxref.hooks.routing import Rerouter
from jaxref.hooks.scope import Hook, Numbered
from jaxref.running.watching import CallHooks, Watch
from jaxref.spec import Place, Spec, TowerLayer


@dataclass(frozen=True)
class Options:
    context: int
    dtype: np.dtype = field(default_factory=lambda: np.dtype(np.float64))
    arithmetic: Arithmetic = EXACT
    flips: FlipTable | None = None
    routes: Mapping[int, Array] = field(default_factory=dict)
    record: bool = False  # the margins of every decision
    residuals: bool = False
    hooks: Mapping[Any, tuple[Hook, ...]] = field(default_factory=dict)  # by place. They act before the roundings
    observers: Mapping[Any, tuple[Hook, ...]] = field(default_factory=dict)  # and these after them
    watch: Watch = field(default_factory=Watch)  # which is traced once a call's shape is known
    declared: bool = True  # otherwise `context` only bounds a window, whose own length is its context
    traced: CallHooks | None = None  # what `watch` became
    handed_on: dict[str, Array] = field(default_factory=dict)  # its hooks' earlier values, as the run passes them

    def __post_init__(self) -> None:
        if self.arithmetic != EXACT and self.dtype != np.float64:
            raise UnsupportedError(f"an engine's roundings are defined on float64, and this run is in {self.dtype}")

    @property
    def uniform(self) -> bool:
        """Whether every block is treated alike, and only the stream and the state are kept."""
        return not (self.routes or self.hooks or self.observers or self.traced or self.record or self.residuals)

    def hooks_at(self, spec: Spec, place: Place) -> tuple[Hook, ...]:
        hooks, observers = self.hooks.get(place, ()), self.observers.get(place, ())
        if self.traced and place in self.traced.patchers:
            hooks += (self.traced.patchers[place].given(self.handed_on),)
        if self.traced and place in self.traced.capturers:
            observers += (self.traced.capturers[place],)
        if self.arithmetic != EXACT:
            hooks += (Rounder(self.arithmetic, self.record, None if isinstance(place, TowerLayer) else self.flips),)
        if (
            isinstance(place, int)
            and place in spec.routers
            and (self.record or self.flips is not None or place in self.routes)
        ):
            hooks += (Rerouter(self.record, self.flips, self.routes.get(place)),)
        if isinstance(place, int) and spec.vision and spec.vision.deepstack:
            observers += (Numbered(np.int32(place)),)
        return hooks + observers

    def for_call(self, spec: Spec, batch: int, time: int, keys: int, *, in_tower: bool = False) -> "Options":
        """The vision tower's sites count only in a call of its own."""
        if not self.watch:
            return self
        if not (watch := self.watch if in_tower else self.watch.in_text):
            return replace(self, watch=watch)
        return replace(self, traced=watch.hooks(spec, batch, time, keys, self.dtype), handed_on={}, watch=Watch())

    @property
    def hands_on(self) -> frozenset[str]:
        """The sites that hooks read from later blocks."""
        return self.traced.handed_on if self.traced else frozenset()
