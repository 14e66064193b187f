"""The description of a drafter: a tower that guesses tokens from what the model, its target, has computed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from jaxref.errors import InputError, UnsupportedError
from jaxref.layers.drafting import DraftEnds
from jaxref.layers.head import Ends
from jaxref.spec import Spec, Tower

DRAFTER = "drafter"


@dataclass(frozen=True, kw_only=True)
class Drafter(Tower):
    """A checkpoint with several draft layers has one for each step: "drafter", "drafter2" and so on."""

    ends: DraftEnds
    prefix: str  # has "{}" for the block's number, if that is part of it
    reads: tuple[str, ...] = ("head.in",)  # the target's sites, which side by side are its h
    # Its attention may take the target's keys and values: each name, with the layer. It then keeps none of its own.
    takes: tuple[tuple[str, int], ...] = ()
    first_position: int = 1  # of row 0
    single_step: str | None = None  # the setting for whose sake it cannot be run again on its own output

    def prefix_of(self, layer: int) -> str:
        return self.prefix.format(layer)

    @property
    def sites_read(self) -> tuple[str, ...]:
        cached = (f"{layer}.mixer.{part}" for _, layer in self.takes for part in ("key", "value"))
        return tuple(dict.fromkeys((*self.reads, *cached)))

    def alone(self, target: Spec) -> "DrafterSpec":
        family, format = self.stored_as or (target.family, target.format)
        ends = replace(self.ends, borrowed=())  # by itself it has every weight, whoever lent it
        sizes = ends.vocab, self.width
        return DrafterSpec(family, format, *sizes, self.blocks, ends.head, ends.embedding_scale, own_ends=ends)


@dataclass(frozen=True, kw_only=True)
class DrafterSpec(Spec):
    """A drafter as a model by itself, which is how it is run and checked."""

    own_ends: DraftEnds

    @property
    def ends(self) -> Ends:
        return self.own_ends


def drafters_of(spec: Spec) -> tuple[Drafter, ...]:
    return tuple(tower for tower in spec.towers if isinstance(tower, Drafter))


def without_drafters(spec: Spec) -> Spec:
    return replace(spec, towers=tuple(tower for tower in spec.towers if not isinstance(tower, Drafter)))


def numbered(count: int) -> Iterator[str]:
    return (f"{DRAFTER}{step + 1 if step else ''}" for step in range(count))


def steps_of(spec: Spec, depth: int) -> tuple[Drafter, ...]:
    """The drafter that makes each step. If there is only one, it makes them all."""
    if not (drafters := drafters_of(spec)):
        raise InputError("this model was loaded without a drafter: load it with drafter=True, or drafter=PATH")
    if 1 < len(drafters) < depth:
        raise UnsupportedError(f"this model has a draft layer for each of {len(drafters)} steps, and none for {depth}")
    if depth > 1 and drafters[0].single_step:
        raise UnsupportedError(f"jaxref does not compute {drafters[0].single_step}, which changes every depth above 1")
    return drafters[:depth] if len(drafters) > 1 else drafters * depth
