"""What the reports on logits, gradients and functions have in common."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

WIDTH, LABEL_WIDTH = 80, 12

Verdict = Literal["rounding", "inconclusive", "fault"]
Labelled = list[tuple[str, str]]  # the rows of a printed report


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


@dataclass(frozen=True, kw_only=True)
class FaultySite:
    """One fault in one array, and the worst value at the position where it first shows."""

    site: str  # "3.out" is the stream after layer 3
    position: int
    channel: int  # in logits, a token
    expected: float  # from the engine's own inputs to that stage
    actual: float
    cause: str | None = None
    explanation: str | None = None

    def __str__(self) -> str:
        digits = next(
            count
            for count in range(4, 18)
            if f"{self.actual:.{count - 1}g}" != f"{self.expected:.{count - 1}g}" or count == 17
        )
        values = f"channel {self.channel} is {self.actual:.{digits}g}, and should be {self.expected:.{digits}g}"
        return f"{self.site}: at position {self.position}, {values}."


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
class SequenceGap:
    """One sequence of a pool, by its number from 0, with the same figures."""

    sequence: int
    over_floor: float
    gap: float
    expected_gap: float

    def __str__(self) -> str:
        return f"sequence {self.sequence}: {times_the_floor(self.over_floor)}"


@dataclass(frozen=True)
class Pool:
    """All the positions together. `gap` is their mean error, or `from_tokens` the share that missed the best token."""

    sequences: int
    positions: int
    from_tokens: bool
    faulty: bool
    over_floor: float
    gap: float
    expected_gap: float  # from rounding alone
    worst: tuple[SequenceGap, ...]

    def rows(self) -> Labelled:
        if self.from_tokens:
            missed, expected = round(self.gap * self.positions), round(self.expected_gap * self.positions, 1)
            gap = f"{missed} of {self.positions} tokens are not float64's best. Rounding alone would make {expected:g}."
        else:
            gap = (
                f"{self.gap:.2g} from float64 at the mean position, where rounding alone would make "
                f"{self.expected_gap:.2g}. Pooled, the error is {times_the_floor(self.over_floor)}."
            )
        worst = [each for each in self.worst if self.sequences > 1 and (each.gap or not self.from_tokens)]
        return [("gap", gap), *listed("worst", worst, len(worst))]


@dataclass(frozen=True)
class TokenMismatch:
    """The first id that differs. A side that has ended has None. `logits_verdict` is for the ids that were run."""

    position: int | None  # None if a server gave only the count of its tokens
    engine: int | None
    tokenizer: int | None
    engine_text: str | None
    tokenizer_text: str | None
    logits_verdict: Verdict
    explanation: str | None = None

    def __str__(self) -> str:
        sides = (self.engine, self.engine_text), (self.tokenizer, self.tokenizer_text)
        found, wanted = ("nothing" if token is None else f"{token} {text!r}" for token, text in sides)
        where = f"at position {self.position} the engine has {found}, and the tokenizer {wanted}"
        return ". ".join(filter(None, [where * (self.position is not None), self.explanation]))


@dataclass(frozen=True, repr=False, kw_only=True)
class BaseReport:
    verdict: Verdict
    unjudged: tuple[str, ...] = ()
    precision: str
    notes: tuple[str, ...] = ()

    def as_dict(self) -> dict[str, Any]:
        """Gives the attributes as plain dicts and sequences, for JSON."""
        return asdict(self)

    def _headline_of(self, arithmetic: str, *, fault: str, extent: str = "") -> str:
        """`fault` says where one is, and `extent` how much has passed."""
        if self.verdict == "fault":
            return f"fault{fault}: rounding in {arithmetic} cannot explain it"
        if self.verdict == "inconclusive":
            return "inconclusive: no fault was found, but too little could be judged"
        return f"rounding (no fault found): {arithmetic} explains the difference from float64{extent}"

    def _framed(self, headlines: Labelled, details: Labelled) -> Labelled:
        unjudged = [("unjudged", text) for text in self.unjudged]
        return headlines + unjudged + details + [("note", text) for text in self.notes]


@dataclass(frozen=True, repr=False, kw_only=True)
class ModelReport(BaseReport):
    """On either pass of a whole model."""

    tokens: int
    first_layer: int | None = None
    routing_calls: tuple[TakenRoute, ...] = ()
    cause: str | None = None
    explanation: str | None = None

    def cause_rows(self) -> Labelled:
        """Gives the pair of a label and a text for the cause, in a list that is empty if there is none."""
        return [("cause", ". ".join(filter(None, [self.cause, self.explanation])))] if self.explanation else []


def verdict_of(faulty: object, unjudged: object) -> Verdict:
    """A fault stands however little was judged."""
    return "fault" if faulty else "inconclusive" if unjudged else "rounding"


def times(ratio: float) -> str:
    """A floor of a few runs is good to two digits at most."""
    return f"{float(f'{ratio:.2g}'):,g} times"


def times_the_floor(ratio: float) -> str:
    """A report's reader may not know the word "floor"."""
    return f"{times(ratio)} the expected rounding error"


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else f"{100 * share:.0f}%" if share < 100 else f"{share:.2g} times"


def sensitivity(changes: Sequence[str]) -> Labelled:
    text = f"A bug would have been caught if it {', or '.join(changes)}. Smaller ones can hide in the rounding."
    return [("sensitivity", text)] if changes else []


def listed(label: str, items: Sequence[object], most: int) -> Labelled:
    lines = [*map(str, items[:most])] + [f"and {len(items) - most} more"] * (len(items) > most)
    return [("" if number else label, line) for number, line in enumerate(lines)]


def as_text(rows: Labelled) -> str:
    """A row without a label continues a list. There, an item's further lines are indented, to tell the items apart."""
    wrapper, lines = textwrap.TextWrapper(WIDTH, break_long_words=False, break_on_hyphens=False), []
    for number, (label, text) in enumerate(rows):
        in_list = not all(each for each, _ in rows[number : number + 2])
        wrapper.initial_indent, wrapper.subsequent_indent = label.ljust(LABEL_WIDTH), " " * (LABEL_WIDTH + 2 * in_list)
        lines.append(wrapper.fill(text))
    return "\n".join(lines)
