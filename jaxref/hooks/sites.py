"""What a layer declares about each of its values."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Holds(Enum):
    """What a hook may assume of a site's value, whichever kind of layer it belongs to."""

    VALUES = auto()
    OPERAND = auto()  # what a matrix reads
    PRODUCT = auto()  # and what it gives
    VARIANCE = auto()  # a norm's mean square. The setting is its epsilon
    ANGLE = auto()  # the setting is the Rope
    QUERY = auto()
    CACHED = auto()  # keys or values, as the cache will keep them
    WINDOW = auto()  # the setting is the model's own
    SCORES = auto()  # the setting is the softcap
    ATTENDED = auto()  # a sum over the keys
    INDEX_SCORES = auto()  # the setting is the size of a group
    CONVOLVED = auto()
    LOG_DECAY = auto()  # the setting, if any, is how many tokens engines sum it over
    MEMORY = auto()  # of a recurrence, after each token
    ACTIVATED = auto()  # the setting is the activation
    MERIT = auto()  # of each expert
    CONTEST = auto()  # the best are kept. The setting is how many, or None if no contender is passed over
    ROUTES = auto()  # the setting is the number of experts
    UPDATE = auto()  # to the stream
    STREAM = auto()
    LOGITS = auto()  # the setting is the softcap


@dataclass(frozen=True)
class Site:
    """One named value of a layer."""

    name: str
    meaning: str
    axes: tuple[tuple[str, int | None], ...]  # a size of None depends on the call
    holds: Holds = Holds.VALUES
    setting: Any = None
    # A 16-bit engine's error here, in units of its type, or None if it makes none. One rounding is 0.74 units, and most
    # sites stand for several: a rope rounds its table, two products and their sum. The figures are fitted to engines.
    error: float | None = None
    call: str | None = None  # the name under which its roundings are listed and flipped
    role: str | None = None  # of the matrix that reads an operand
    spared: bool = False  # an engine that quantises a model of floats leaves this matrix alone, as it does a router

    def shape(self, batch: int, time: int, keys: int) -> tuple[int, ...]:
        """In a call whose queries can meet so many `keys`. An axis of groups has its `setting` keys in each."""
        sizes = {"batch": batch, "time": time, "keys": keys}
        return tuple(size or sizes.get(name) or -(-keys // self.setting) for name, size in self.axes)

    @property
    def time_axis(self) -> int:
        return [name for name, _ in self.axes].index("time")

    @property
    def key_axis(self) -> int | None:
        """The axis that has an entry for each key, if there is one."""
        return next((axis for axis, (name, _) in enumerate(self.axes) if name == "keys"), None)

    @property
    def width(self) -> int:
        """How many elements one token has here, for one of its routes."""
        return math.prod(size or 1 for name, size in self.axes if name != "chosen")


def site(
    name: str,
    meaning: str,
    holds: Holds = Holds.VALUES,
    setting: Any = None,
    *,
    error: float | None = None,
    call: str | None = None,
    role: str | None = None,
    spared: bool = False,
    **axes: Any,
) -> Site:
    """The `axes` follow batch and time, unless they name those too."""
    axes = axes if "time" in axes else {"batch": None, "time": None} | axes
    return Site(name, meaning, tuple(axes.items()), holds, setting, error, call, role, spared)
