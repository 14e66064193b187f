"""The forms in which a fault is proposed. Each comes down to a change of a block's or an end's `Faults`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from jaxref.diagnosis.engine.costly_faults import Narrowing
from jaxref.diagnosis.engine.faults import Faults
from jaxref.diagnosis.floors.judgement import Judgement
from jaxref.layers.declaration import Site, Weight
from jaxref.spec import MainPlace, Spec

# Handicaps, by which a misfit is multiplied. Both are fitted.
FITTED = 1.05  # a hypothesis with a free number can imitate one without
GENERAL = 1.02  # and a general one can be a particular one in other words

Places = tuple[MainPlace, ...]


@dataclass(frozen=True)
class Cause:
    name: str | None  # None if no fault fits
    sentence: str
    only_in: Literal["embedding", "head"] | None = None
    factor: float | None = None  # of a wrong scale


@dataclass(frozen=True)
class Part:
    """One place of a model, with what it declares."""

    place: MainPlace
    sound: Faults
    sites: tuple[Site, ...]
    weights: tuple[Weight, ...]

    @classmethod
    def of(cls, spec: Spec, place: MainPlace, sound: Faults) -> "Part":
        return cls(place, sound, tuple(spec.sites_of(place).values()), tuple(spec.weights_of(place).values()))

    def narrowed(self, **changes: Any) -> Faults:
        return self.sound.replace(
            narrowing=Narrowing.none(len(self.sites), len(self.sound.declared)).replace(**changes)
        )


# Gives None for a part that cannot have the fault.
Change = Callable[[Part], Faults | None]


@dataclass(frozen=True)
class Hypothesis:
    cause: str
    words: str  # what the engine does, to follow "The dump fits if"
    change: Change
    handicap: float = 1.0
    in_embedding: bool = False  # the head has the same place


@dataclass(frozen=True)
class Estimate:
    """A fault that cannot be planted exactly. It has evidence of its own, and a test of whether a stage `fits` it."""

    cause: str
    words: str
    scope: Places  # empty for the whole engine
    fits: Callable[[Judgement], bool]
    remark: str = ""
    misfit: float = 0.0  # by which estimates of one kind are ranked


@dataclass(frozen=True)
class Dial:
    """Hypotheses that differ by one number. The first of the `starts` is near the model's `own`, to give a slope."""

    at: Callable[[float], Hypothesis]
    own: float | None  # None if no number gives the model. The first start is then a guess like the others
    starts: Sequence[float]
    signed: bool = False  # otherwise the number is positive
    subject: str | None = None  # what is scaled. Dials with subjects may be one fault under several names


@dataclass(frozen=True)
class Variants:
    """Proposals so alike that the others are worth trying only if the first points the right way."""

    proposals: Sequence[Hypothesis | Dial]


Proposal = Hypothesis | Dial | Variants


def setting(**changes: Any) -> Change:
    """Sets fields of the faults, in every part that has them all."""
    return lambda part: (
        None if any(getattr(part.sound, name) is None for name in changes) else part.sound.replace(**changes)
    )


def instead(name: str, own: Any, value: Any) -> Change:
    return lambda part: part.sound.replace(**{name: value}) if getattr(part.sound, name) == own else None


def joined(words: Sequence[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
