"""Faults that a reply shows by itself, with no model to hold it against."""

from typing import NamedTuple

from jaxref.diagnosis.servers.replies import Observed, differ


class Contradiction(NamedTuple):
    position: int
    name: str
    sentence: str


def between_copies(sequence: Observed) -> Contradiction | None:
    for position, step in sequence.steps.items():
        if step.contradiction:
            sentence = f"The reply contradicts itself: at position {position}, {step.contradiction}."
            return Contradiction(position, "contradiction", sentence)
    return None


def in_greedy_choice(sequence: Observed, excused: frozenset[int], *, may_penalise: bool) -> Contradiction | None:
    """The first generated token that the server's own list puts below another, which it was free to choose."""
    for position, step in sequence.steps.items():
        if step.token is None or not step.top or (step.token not in step.top and step.untold):
            continue
        seen = set(sequence.tokens[: position + 1]) if may_penalise else ()
        rivals = {token: value for token, value in step.top.items() if token not in excused and token not in seen}
        own = step.top.get(step.token, min(step.top.values()))
        if rivals and rivals[best := max(rivals, key=rivals.__getitem__)] > own and differ(rivals[best], own):
            sentence = (
                f"The server was asked for its likeliest token. At position {position} it chose {step.token}, though "
                f"its own list puts {best} higher, by {rivals[best] - own:.2g} or more. Look at its sampler."
            )
            return Contradiction(position, "greedy", sentence)
    return None
