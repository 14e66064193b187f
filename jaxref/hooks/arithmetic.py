"""The one place where layers meet an engine's arithmetic.

An `Engine` lives for one trace of one block. Layers hand it what an engine would round; it rounds, applies flips, and
collects the margins that the block returns.
"""

from collections import OrderedDict
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int

from jaxref.hooks import grids
from jaxref.hooks.calls import EXPERT_HIDDEN, SITES, FlipTable, flipped_elements, flipped_routes
from jaxref.hooks.modes import EXACT, Arithmetic, StateStorage
from jaxref.hooks.roundings import CACHE_ROUNDINGS, Rounded, Rounding, activation_rounding, straight_through
from jaxref.weights.matrix import Weights

Part = TypeVar("Part")


class Probe(Protocol):
    """A pytree that may change a block as it is traced. Through one, `check` adds noise and tries out faults."""

    def rewritten(self, spec: Part, weights: Weights) -> tuple[Part, Weights]: ...

    def tap(self, point: str, values: Array, engine: "Engine", *context: Any) -> Array: ...


class Controls(struct.PyTreeNode):
    """How one block departs from exact arithmetic. The modes are static; the rest is data, and compiles nothing."""

    arithmetic: Arithmetic = struct.field(pytree_node=False, default=EXACT)
    record: bool = struct.field(pytree_node=False, default=False)
    layer: Int[Array, ""] | np.int32 | None = None
    flips: FlipTable | None = None
    routes: Int[Array, "batch time chosen"] | None = None  # experts to use instead; -1 leaves a token to the router
    probe: Probe | None = None

    def rewritten(self, spec: Part, weights: Weights) -> tuple[Part, Weights]:
        return (spec, weights) if self.probe is None else self.probe.rewritten(spec, weights)


class RoundingMargins(struct.PyTreeNode):
    """The margin of every element at one site. At `expert_hidden` each token has a row for each of its routes."""

    site: str = struct.field(pytree_node=False)
    words: tuple[int, ...] = struct.field(pytree_node=False)
    margin: Float[Array, "batch time *chosen width words"]
    step: Float[Array, "batch time width"] | None = None  # of cache elements; an int8 word's is 1


class RoutingMargins(struct.PyTreeNode):
    """A router's cuts: between groups, if it has any, then between experts."""

    margin: Float[Array, "batch time cuts"]
    score: Float[Array, "batch time cuts"]
    routes: Int[Array, "batch time chosen"]  # the experts used
    preferred: Int[Array, "batch time chosen"]  # the router's own choice, before flips and forced routes
    merit: Float[Array, "batch time experts"]  # what it ranked them by


Margins = RoundingMargins | RoutingMargins
# In the order of computation. The key tells apart the roundings of one site.
Record = OrderedDict[str, Margins]


class Engine:
    def __init__(self, controls: Controls, positions: Int[Array, "*shape"], *, in_expert: bool = False) -> None:
        self.controls = controls
        self.positions = positions
        self.in_expert = in_expert
        self.record: Record = OrderedDict()

    def for_expert(self, positions: Array) -> "Engine":
        """An engine for the tokens that visit one expert, with a record of its own."""
        return Engine(self.controls, positions, in_expert=True)

    def tap(self, point: str, values: Array, *context: Any) -> Array:
        """The values as they are, unless the run has a probe."""
        probe = self.controls.probe
        return values if probe is None else probe.tap(point, values, self, *context)

    def operand(self, site: str, values: Array, expert: Array | int = 0) -> "Operand":
        return Operand(values, self, site, expert)

    def cached(self, site: str, rows: Float[Array, "batch time *heads dim"]) -> Array:
        """Keys or values as the cache holds them. All the heads of a token are one row."""
        rounding, rows = CACHE_ROUNDINGS[self.controls.arithmetic.kv], self.tap(site, rows)
        if rounding is None:
            return rows
        return self.round(rounding, site, rows.reshape(*rows.shape[:2], -1)).values.reshape(rows.shape)

    @property
    def rounds_memory(self) -> bool:
        return self.controls.arithmetic.state == StateStorage.BF16

    def stored_memory(self, memory: Array) -> Array:
        return straight_through(memory, grids.bfloat16(grids.float32(memory))) if self.rounds_memory else memory

    def flipped_routes(self) -> Array | None:
        flips, layer = self.controls.flips, self.controls.layer
        return None if flips is None or layer is None else flipped_routes(jnp.asarray(flips), layer, self.positions)

    def note(self, key: str, margins: Margins) -> None:
        if self.controls.record:
            self.record.setdefault(key, margins)

    def round(self, rounding: Rounding, site: str, rows: Array, expert: Array | int = 0) -> Rounded:
        flips, layer = self.controls.flips, self.controls.layer

        def flipped(word: int) -> Array | None:
            if flips is None or layer is None:
                return None
            number = SITES.index(site) + (expert if site == EXPERT_HIDDEN else 0)
            return flipped_elements(jnp.asarray(flips), layer, number, word, self.positions, rows.shape[-1])

        rounded = rounding.round(jax.lax.stop_gradient(rows), flipped)
        rounded = replace(rounded, values=straight_through(rows, rounded.values))
        if rounding.words and self.controls.record:
            margin = jnp.stack([rounded.margins[word] for word in rounding.words], axis=-1)
            self.note(f"{site} {rounding.round.__name__}", RoundingMargins(site, rounding.words, margin, rounded.step))
        return rounded


class Operand:
    """A vector on its way into projections. Each rounding of it is made once, when a weight first reads it."""

    def __init__(self, exact: Array, engine: Engine, site: str, expert: Array | int = 0) -> None:
        self.exact = exact
        self.engine = engine
        self._site, self._expert = site, expert
        self._roundings: dict[Rounding, Rounded] = {}

    def read_by(self, kind: str) -> Rounded:
        """What a weight of the stored type `kind` reads. Call it ahead of a loop that reads the operand."""
        rounding = activation_rounding(self.engine.controls.arithmetic.activations, kind)
        if rounding is None:
            return Rounded(self.exact)
        if rounding not in self._roundings:
            self._roundings[rounding] = self.engine.round(rounding, self._site, self.exact, self._expert)
        return self._roundings[rounding]

    def rows(self, index: Int[Array, " rows"], engine: Engine, factor: Array | None = None) -> "Operand":
        """Some tokens' vectors, each times its `factor`, with the roundings made so far."""

        def take(array: Array) -> Array:
            taken = jnp.take(array.reshape(-1, array.shape[-1]), index, axis=0, mode="clip")
            return taken if factor is None else taken * factor[:, None]

        chosen = Operand(take(self.exact), engine, self._site)
        for rounding, rounded in self._roundings.items():
            chosen._roundings[rounding] = Rounded(take(rounded.values), sum_error=jax.tree.map(take, rounded.sum_error))
        return chosen
