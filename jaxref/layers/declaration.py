"""How a kind of layer declares itself. Loading, gradients, LoRA, rounding and `check` read nothing else about it."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxref.hooks.scope import Scope as Scope
from jaxref.hooks.sites import Feature as Feature, Holds as Holds, Site as Site, site as site

Vectors = Float[Array, "batch time width"]
Part = TypeVar("Part")
Parts = tuple[tuple[str, int], ...]  # each symbol in turn, with its rows. They repeat until the weight is full


class Use(Enum):
    PROJECTION = auto()  # a matrix that vectors are multiplied by
    TABLE = auto()  # a matrix whose rows are looked up
    GAIN = auto()
    BIAS = auto()
    SINKS = auto()
    OTHER = auto()


class Initial(NamedTuple):
    """The normal distribution from which a fresh model, which is yet to be trained, draws a weight."""

    mean: float = 0.0
    deviation: float = 0.0


ZERO, TABLE_ROWS = Initial(), Initial(0.0, 0.02)


@dataclass(frozen=True)
class Weight:
    """One weight of a layer. Its `name` is its role: the key in a block's weights, in `parameters` and in skills."""

    name: str
    shape: tuple[int, ...]
    axes: tuple[str, ...]  # a name for each entry of the shape, such as "experts", "neurons" or "width"
    use: Use = Use.OTHER
    initial: Initial = ZERO
    trained: bool = False  # by a bake
    sliced: bool = False  # a run may need only some entries of its first axis
    offset: float | None = None  # that the layer adds to a gain. None for one that every family stores whole
    heads: int = 1  # among which its rows are divided
    parts: Parts = ()  # if its rows are those of several symbols of the equations
    prefix: str = ""  # that the parts around it have put before its name
    sublayer: str = ""

    @property
    def is_matrix(self) -> bool:
        return self.use in (Use.PROJECTION, Use.TABLE)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def neurons(self) -> str | None:
        """The set of neurons that it has a row or a column for: the prefix of that set's roles."""
        return self.prefix if "neurons" in self.axes else None

    @property
    def by_column(self) -> bool:
        return self.is_matrix and self.axes[-1] == "neurons"

    def given(self, **settings: Any) -> "Weight":
        return replace(self, **settings)


def weight(name: str, use: Use = Use.OTHER, initial: Initial | None = None, /, **axes: int) -> Weight:
    """By default a gain begins at 1, a matrix keeps the size of what it reads, and anything else begins at 0."""
    shape = tuple(axes.values())
    usual = {Use.GAIN: Initial(1.0), Use.PROJECTION: Initial(0.0, max(shape[-1], 1) ** -0.5), Use.TABLE: TABLE_ROWS}
    return Weight(name, shape, tuple(axes), use, initial or usual.get(use, ZERO))


class Constant(NamedTuple):
    """A small tensor that is part of a model's description, and not a weight. Its values lie in `least` to `most`."""

    role: str
    shape: tuple[int, ...]
    least: float
    most: float = math.inf
    whole: bool = True
    by_token: bool = False  # before its `shape`, it has an axis over the vocabulary
    held: Any = None  # the values that the part has now


# What a part's method `with_constants` is given. It answers None if the checkpoint's format has no such tensor.
ReadConstant = Callable[[Constant], np.ndarray | None]
Declarations = Iterable[Weight | Site]


class Layer(ABC):
    """A frozen dataclass, whose fields are its settings. A field `norm` left at `BLOCKS_NORM` becomes the block's."""

    # Its state's name in a `BlockState`. The arrays of a "cache" are [batch, heads, capacity, dim]: `apply` gets them
    # as they were, or None at the start of a run that keeps none, and returns only the rows to append.
    # With several names, its state is a tuple.
    keeps: ClassVar[str | tuple[str, ...] | None] = None
    numbered: ClassVar[bool] = False  # whether it needs `at.layer`
    needs_x64: ClassVar[bool] = False  # for integers, even in a float32 run
    norms_its_input: ClassVar[bool] = False  # if so, it is given the stream as it is

    @property
    def state_names(self) -> tuple[str, ...]:
        return (self.keeps,) if isinstance(self.keeps, str) else self.keeps or ()

    @property
    def shares(self) -> bool:
        """Whether it leaves values in `at.shared` for later layers. Equal layers leave the same names and shapes."""
        return False

    @abstractmethod
    def declare(self, width: int) -> Declarations:
        """Its weights and its sites, in the order in which `apply` meets them."""

    def init_state(self, zeros: Callable[..., Array], width: int, capacity: int) -> Any:
        """Its state before the first token. `zeros(*shape)` puts the batch's axis first."""
        return None

    @abstractmethod
    def apply(self, x: Vectors, state: Any, at: Scope) -> tuple[Vectors, Any]:
        """Its output, and its next state. Padding, where `at.span.valid` is false, must not enter the state."""

    def in_common_form(self, role: str, values: np.ndarray) -> np.ndarray:
        """A weight with whatever its file's format did to it undone, so that two formats can be compared."""
        return values

    def common_form(self) -> "Layer":
        """The layer as it would be for such weights."""
        return self


def fields_of(part: Any) -> dict[str, Any]:
    return {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}


def changed_fields(part: Any) -> dict[str, Any]:
    """Those that differ from their defaults, so that a new setting changes no description of an older model."""
    values = fields_of(part)
    return {field.name: values[field.name] for field in dataclasses.fields(part) if values[field.name] != field.default}


def prefixed(declarations: Declarations, sites: str, roles: str) -> Iterator[Weight | Site]:
    """The counterpart of `Scope.within`."""
    for each in declarations:
        if isinstance(each, Site):
            yield replace(each, name=sites + each.name, role=each.role and roles + each.role)
        else:
            yield replace(each, name=roles + each.name, prefix=roles + each.prefix)


def by_name(kind: type[Part], declarations: Declarations) -> dict[str, Part]:
    return {each.name: each for each in declarations if isinstance(each, kind)}


def with_each(part: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a spec, or of some of it, in which `change` has had every dataclass, the innermost first."""
    if isinstance(part, tuple) and part and dataclasses.is_dataclass(part[0]):
        return tuple(with_each(each, change) for each in part)
    if not dataclasses.is_dataclass(part) or isinstance(part, type):
        return part
    return change(replace(part, **{name: with_each(value, change) for name, value in fields_of(part).items()}))
