"""What a layer declares about each of its values."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Literal


class Holds(Enum):
    """What a hook may assume of a site's value, whichever kind of layer it belongs to."""

    VALUES = auto()
    NORMED = auto()  # the stream, as a sublayer or the head reads it
    OPERAND = auto()  # what a matrix reads
    PRODUCT = auto()  # and what it gives
    VARIANCE = auto()  # a norm's mean square
    ANGLE = auto()
    QUERY = auto()
    CACHED = auto()  # keys, and then any values, as the cache will keep them
    WINDOW = auto()
    SCORES = auto()
    PATTERN = auto()  # their softmax
    ATTENDED = auto()  # a sum over the keys
    INDEX_SCORES = auto()
    CONVOLVED = auto()
    LOG_DECAY = auto()
    MEMORY = auto()  # of a recurrence, after each token
    RECALLED = auto()  # what a query reads from it
    ACTIVATED = auto()
    MERIT = auto()  # of each expert
    CONTEST = auto()  # the best are kept
    ROUTES = auto()
    ROUTE_WEIGHTS = auto()
    UPDATE = auto()  # to the stream
    STREAM = auto()
    LOGITS = auto()


@dataclass(frozen=True)
class Feature:
    """A part of a layer's formula that changes nothing in a short sequence, so that an engine can lack it unnoticed."""

    name: str
    after: int
    # It acts after so many tokens, from this position on, at each multiple of it, or in any longer context.
    counts: Literal["tokens", "positions", "multiples", "context"] = "tokens"

    def acts(self, row: int, origin: int, context: int) -> bool:
        """Whether it has by this row of a sequence whose first position is `origin`."""
        counted = {"tokens": 0, "positions": origin, "multiples": origin % max(self.after, 1)}
        return (context - 1 if self.counts == "context" else counted[self.counts] + row) >= self.after


@dataclass(frozen=True)
class Site:
    """One named value of a layer, and the settings of the formula that makes it."""

    name: str
    meaning: str
    axes: tuple[tuple[str, int | None], ...]  # a size of None depends on the call
    holds: Holds = Holds.VALUES
    steps: int | None = None  # that an engine rounds on the way from the last site, where `holds` does not tell
    call: str | None = None  # the name under which its roundings are listed and flipped
    role: str | None = None  # of the matrix that reads an operand
    spared: bool = False  # an engine that quantises a model of floats leaves this matrix alone, as it does a router

    epsilon: float | None = None  # of a variance
    rope: Any = None  # the `Rope` of an angle
    scale: float | None = None  # of queries that meet each head's keys and values just as the cache keeps them
    softcap: float | None = None  # of scores or logits
    window: int | None = None
    group_size: int = 1  # the keys in each entry of an axis of groups
    summed_over: int | None = None  # the most tokens over which engines sum a log decay, if that is not one chunk
    activation: Any = None
    kept: int | None = None  # of a contest, or None if no contender is passed over
    experts: int = 0  # that routes choose among
    features: tuple[Feature, ...] = ()  # that first show in this value

    def shape(self, batch: int, time: int, keys: int) -> tuple[int, ...]:
        """In a call whose queries can meet so many `keys`."""
        sizes = {"batch": batch, "time": time, "keys": keys, "groups": -(-keys // self.group_size)}
        return tuple(size or sizes[name] for name, size in self.axes)

    @property
    def time_axis(self) -> int:
        return [name for name, _ in self.axes].index("time")

    @property
    def key_axis(self) -> int | None:
        """The axis that has an entry for each key, if there is one."""
        return next((axis for axis, (name, _) in enumerate(self.axes) if name == "keys"), None)

    @property
    def by_route(self) -> bool:
        """Whether a token has a row for each expert that it visits."""
        return "chosen" in dict(self.axes)

    @property
    def width(self) -> int:
        """How many elements one token has here, for one of its routes."""
        return math.prod(size or 1 for name, size in self.axes if name != "chosen")

    def given(self, **settings: Any) -> "Site":
        return replace(self, **settings)


def site(name: str, meaning: str, holds: Holds = Holds.VALUES, **axes: Any) -> Site:
    """The `axes` follow batch and time, unless they name those too."""
    axes = axes if "time" in axes else {"batch": None, "time": None} | axes
    return Site(name, meaning, tuple(axes.items()), holds)
