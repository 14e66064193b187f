"""What the reports on logits, gradients and functions have in common."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

WIDTH, LABEL_WIDTH = 80, 12
INCONCLUSIVE = "inconclusive: no fault was found, but too little could be judged"

Verdict = Literal["rounding", "inconclusive", "fault"]


@dataclass(frozen=True)
class TakenRoute:
    """A token that the engine sent to the experts `taken` instead of `expected`, across a cut of this `margin`."""

    layer: int
    position: int
    margin: float
    expected: tuple[int, ...]
    taken: tuple[int, ...]

    def __str__(self) -> str:
        taken = ", ".join(str(expert) for expert in self.taken if expert not in self.expected)
        passed = ", ".join(str(expert) for expert in self.expected if expert not in self.taken)
        choice = f"the engine took expert {taken} instead of {passed}, in a near tie (margin {self.margin:.2g})"
        return f"layer {self.layer}, position {self.position}: {choice}"


@dataclass(frozen=True)
class NonFinite:
    array: str
    layer: int | None
    position: int
    channel: int
    value: str


@dataclass(frozen=True)
class Exercise:
    """One way of asking a server. `positions` counts those that were judged."""

    name: str
    verdict: Verdict
    positions: int
    error_over_floor: float | None = None
    first_position: int | None = None

    def __str__(self) -> str:
        start = f" from position {self.first_position}" * (self.verdict == "fault")
        error = "" if self.error_over_floor is None else f", {times_the_floor(self.error_over_floor)}"
        return f"{self.name}: {self.verdict}{start} ({self.positions} position{'s' * (self.positions != 1)}{error})"


@dataclass(frozen=True)
class TokenMismatch:
    """The first id that differs. A side that has ended has None. `logits_verdict` is for the ids that were run."""

    position: int
    engine: int | None
    tokenizer: int | None
    engine_text: str | None
    tokenizer_text: str | None
    logits_verdict: Verdict

    def __str__(self) -> str:
        sides = (self.engine, self.engine_text), (self.tokenizer, self.tokenizer_text)
        found, wanted = ("nothing" if token is None else f"{token} {text!r}" for token, text in sides)
        return f"at position {self.position} the engine has {found}, and the tokenizer {wanted}"


def verdict_of(faulty: object, unjudged: object) -> Verdict:
    """A fault stands however little was judged."""
    return "fault" if faulty else "inconclusive" if unjudged else "rounding"


def times_the_floor(ratio: float) -> str:
    """A report's reader may not know the word "floor"."""
    rounded = float(f"{ratio:.3g}")
    return f"{rounded:,g} times the expected rounding error"


def no_fault(arithmetic: str) -> str:
    return f"rounding (no fault found): {arithmetic} explains the difference from float64"


def beyond_rounding(arithmetic: str) -> str:
    return f"rounding in {arithmetic} cannot explain it"


def listed(label: str, items: Sequence[object], most: int) -> list[tuple[str, str]]:
    lines = [*map(str, items[:most])] + [f"and {len(items) - most} more"] * (len(items) > most)
    return [("" if number else label, line) for number, line in enumerate(lines)]


def as_text(rows: list[tuple[str, str]]) -> str:
    """A row without a label continues a list. There, an item's further lines are indented, to tell the items apart."""
    wrapper, lines = textwrap.TextWrapper(WIDTH, break_long_words=False, break_on_hyphens=False), []
    for number, (label, text) in enumerate(rows):
        in_list = not all(each for each, _ in rows[number : number + 2])
        wrapper.initial_indent, wrapper.subsequent_indent = label.ljust(LABEL_WIDTH), " " * (LABEL_WIDTH + 2 * in_list)
        lines.append(wrapper.fill(text))
    return "\n".join(lines)
