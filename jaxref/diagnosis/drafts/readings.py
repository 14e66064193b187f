"""The ways in which an engine may run a drafter: the sound ones, in which engines differ, and the usual mistakes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from jaxref.drafter import Drafter
from jaxref.layers.declaration import with_each
from jaxref.layers.drafting import JoinedInput
from jaxref.spec import Attention, Spec


@dataclass(frozen=True)
class Reading:
    name: str  # of a convention, or of a cause
    words: str
    drafter: Drafter
    first_row: Literal["plain", "zeroed", "extra"] = "plain"
    ahead: int = 1  # how far a row's token stands after the target's

    @property
    def extra_rows(self) -> int:
        return int(self.first_row == "extra")


def _changed(drafter: Drafter, kind: type, change: Any) -> Drafter:
    blocks = with_each(drafter.blocks, lambda part: change(part) if isinstance(part, kind) else part)
    return replace(drafter, blocks=blocks)


def conventions(drafter: Drafter, rows: int, *, shows_positions: bool) -> list[Reading]:
    """The first is that of `jaxref.draft`. Those that the dump could not tell from an earlier one are left out."""
    if drafter.takes:
        return list(_of_an_assistant(drafter, rows))
    found = [Reading("plain", "its first row is like any other, as in jaxref.draft", drafter)]
    if isinstance(drafter.blocks[0].sublayers[0].layer, JoinedInput):
        zeroed = "its first row has zeros for its embedding, as in vLLM"
        extra = "it attends to one more row, of the first token and a state of zeros, as in llama.cpp"
        found += [Reading("zeroed_row", zeroed, drafter, "zeroed"), Reading("extra_row", extra, drafter, "extra")]
    if shows_positions:
        other = replace(drafter, first_position=1 - drafter.first_position)
        position = f", and has the position {other.first_position}"
        moved = (each for each in found if each.first_row != "extra")
        found += [replace(each, words=each.words + position, drafter=other) for each in moved]
    return found


def _of_an_assistant(drafter: Drafter, rows: int) -> Iterator[Reading]:
    def narrower(keys: int) -> Drafter:
        return _changed(
            drafter, Attention, lambda each: replace(each, window=each.window and max(each.window - keys, 1))
        )

    windows = (getattr(block.mixer, "window", None) or rows + 2 for block in drafter.blocks)
    slides = rows > min(windows) - 2
    yield Reading(
        "plain",
        "row i has the position i + 1" + " and one key more than its window" * slides + ", as in transformers",
        drafter,
    )
    earlier = replace(narrower(slides), first_position=0)
    yield Reading("earlier_position", "row i has the position i, as in vLLM", earlier)
    if slides:
        yield Reading("whole_window", "row i has the position i + 1, and as many keys as its window", narrower(1))
        words = "row i has the position i + 1, which takes one place of its window, as in llama.cpp"
        yield Reading("short_window", words, narrower(2))


def mistakes(sound: Reading, target: Spec) -> Iterator[Reading]:
    """In what the drafter is fed."""
    drafter = sound.drafter

    def reading(cause: str, words: str, **changes: Any) -> Reading:
        return replace(sound, name=cause, words=words, **changes)

    yield reading("draft_token", "row i has the embedding of token i, and not of token i + 1", ahead=0)
    if isinstance(drafter.blocks[0].sublayers[0].layer, JoinedInput):
        unnormed = replace(drafter, reads=(f"{target.layers - 1}.out",))
        yield reading("draft_state", "the drafter reads the target's state before its final norm", drafter=unnormed)
        swapped = _changed(drafter, JoinedInput, lambda each: replace(each, hidden_first=True))
        yield reading("draft_order", "the target's state comes before the embedding in their join", drafter=swapped)
        return
    streams = ["embedding", *(f"{layer}.out" for layer in range(target.layers))]
    for shift, words in ((1, "that leave its layers, not those that enter them"), (-1, "of one layer too early")):
        if all(0 <= streams.index(name) + shift <= target.layers for name in drafter.reads):
            moved = replace(drafter, reads=tuple(streams[streams.index(name) + shift] for name in drafter.reads))
            yield reading("draft_state", f"the drafter reads the target's streams {words}", drafter=moved)
    backwards = replace(drafter, reads=drafter.reads[::-1])
    yield reading("draft_order", "the target's streams are joined in the opposite order", drafter=backwards)
