"""Calls that a run could make the other way, and the table that flips them under jit."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import nan

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int

from jaxref.kernels.tiles import round_up

EXPERT_HIDDEN = "expert_hidden"  # each expert has its own, as "expert_hidden.3"
HEAD_IN = "head_in"
ROUTING_NUMBER = 0
TABLE_ROWS = 256

# Each row is (layer, the number of the call's name, position, element, word, expert). Unused rows are -1.
FlipTable = Int[Array, "flips 6"] | np.ndarray
TABLE_COLUMNS = 6


@dataclass(frozen=True)
class RoundingCall:
    """The decision to round one element up or down. Calls that name the same decision are equal, whatever the margin.

    Attributes:
        layer: The layer's number. For the head it is the number of layers.
        site: Which vector is rounded, such as "mixer_in", "key" or "expert_hidden.3".
        position: The token's position.
        element: The index in that vector.
        word: Which rounding of the element: 0 for its code, 1 for a low word or NVFP4's scale, 2 for a 16-bit float.
        margin: How far the value was from the midpoint of its two neighbours.
        step: The spacing of those neighbours, in the margin's unit.
    """

    layer: int
    site: str
    position: int
    element: int
    word: int
    margin: float = field(default=nan, compare=False)
    step: float = field(default=nan, compare=False)

    def __str__(self) -> str:
        place = f"layer {self.layer}, {self.site}[{self.element}] at position {self.position}, word {self.word}"
        return place if np.isnan(self.margin) else f"{place}: margin {self.margin:.3g} of a step of {self.step:.3g}"


@dataclass(frozen=True)
class RoutingCall:
    """A router's decision between the last expert that it keeps and the first that it passes over.

    Attributes:
        layer: The layer's number.
        position: The token's position.
        margin: The difference between the two experts' scores.
        score: The score of the one that is kept.
    """

    layer: int
    position: int
    margin: float = field(default=nan, compare=False)
    score: float = field(default=nan, compare=False)

    def __str__(self) -> str:
        place = f"layer {self.layer}, routing at position {self.position}"
        return place if np.isnan(self.margin) else f"{place}: margin {self.margin:.3g} at a score of {self.score:.3g}"


Call = RoundingCall | RoutingCall


def name_and_expert(site: str) -> tuple[str, int | None]:
    """The parts of a `RoundingCall`'s site."""
    name, _, expert = str(site).partition(".")
    if expert.isdecimal() and len(expert) < 9 and str(int(expert)) == expert:
        return name, int(expert)
    return str(site), None


def call_number(name: str | None) -> int:
    """Stands in a table for whatever name a layer declares as a site's `call`."""
    return zlib.crc32(str(name).encode()) >> 1 | 1


def table_of(calls: Iterable[Call]) -> np.ndarray:
    """The table grows in steps of TABLE_ROWS, so that one more flip rarely changes its shape."""

    def row(call: Call) -> tuple[int, ...]:
        if isinstance(call, RoutingCall):
            return call.layer, ROUTING_NUMBER, call.position, 0, 0, 0
        name, expert = name_and_expert(call.site)
        return call.layer, call_number(name), call.position, call.element, call.word, expert or 0

    rows = list(map(row, calls))
    table = np.full((round_up(max(len(rows), 1), TABLE_ROWS), TABLE_COLUMNS), -1, np.int32)
    table[: len(rows)] = np.reshape(rows, (-1, TABLE_COLUMNS))
    return table


def flipped_routes(table: Array, layer: Array, positions: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
    here = (table[:, 0] == layer) & (table[:, 1] == ROUTING_NUMBER)
    return (here & (table[:, 2] == positions[..., None])).any(axis=-1)


def flipped_elements(
    table: Array, layer: Array, call: str | None, expert: Array | int, word: int, positions: Array, width: int
) -> Bool[Array, "*shape width"]:
    here = (table[:, 0] == layer) & (table[:, 1] == call_number(call)) & (table[:, 4] == word)
    here &= table[:, 5] == jnp.asarray(expert)[..., None]
    none = jnp.zeros((*positions.shape, width), bool)

    def mark() -> Array:
        return none.at[..., table[:, 3]].max(here & (table[:, 2] == positions[..., None]), mode="drop")

    return lax.cond(here.any(), mark, lambda: none)
