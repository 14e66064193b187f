"""What `check` found, as attributes, as JSON and as text."""

from dataclasses import dataclass, field, replace

from jaxref.diagnosis.reports.arrays import GradientReport
from jaxref.diagnosis.reports.parts import (
    Exercise,
    FaultySite,
    Labelled,
    ModelReport,
    NonFinite,
    Pool,
    TokenMismatch,
    as_text,
    listed,
    percent,
    sensitivity,
    times,
    times_the_floor,
)

LISTED_CALLS, LISTED_FAULTS, LISTED_SITES = 5, 12, 8
EXERCISES = {
    "prefill": "prefill",
    "decoding": "decoding",
    "prefix": "a second request with the same prefix",
    "together": "requests sent together",
}
SUBLAYERS = {"mixer": "mixer (attention or recurrence)", "ffn": "feed-forward part"}


@dataclass(frozen=True)
class StageScores:
    """Error over floor at each position from `first_position` on, or None where nothing is known."""

    name: str
    first_position: int
    limit: float  # for any one position
    faulty: bool
    scores: tuple[float | None, ...] = field(repr=False)


@dataclass(frozen=True, repr=False, kw_only=True)
class Report(ModelReport):
    """What `check` found. It prints as text, and its attributes are the keys of `jaxref check --json`.

    The *floor* is the error that rounding alone would make. docs/reference/verdicts.md says more of each attribute.

    Attributes:
        verdict: "rounding", "fault", or "inconclusive" if too little could be judged.
        unjudged: What could not be judged, and what to send instead.
        not_exercised: The model's features that the dump never reached, such as "window". An engine that lacks them
            passes. `jaxref prompt` gives ids that reach them all.
        precision: The precision that was declared.
        judged_as: The arithmetic that decided the verdict.
        tokens: How many tokens the engine read.
        judged_positions: At how many of them it was judged. For a server, this counts all the requests.
        has_layers: Whether it gave the stream after each block.
        first_position: Where the fault first shows.
        first_layer: The first faulty block. None without layers, or for a fault in the embedding or the head.
        first_site: The first given site that is wrong.
        suspect: "mixer" or "ffn", if the error points to one part of that block. It is a hint.
        likely_site: Where one wrong scale or setting would make the error, such as "10.mixer.query", or "*.ffn.out" for
            every layer. It needs no layers in the dump. None unless the evidence points to one place.
        likely_factor: How many times the model's it would be.
        likely_factor_error: The standard deviation of that.
        likely_fault: A sentence about it.
        error_over_floor: The engine's error over the floor, at the median position. A sound engine has up to about 1.
        worst_position_over_floor: The same at the worst position.
        worst_channel_over_floor: The same on the worst channel.
        smallest_fault: The root mean square change in the logits that would have been caught.
        smallest_block_fault: The same, as a share of what a block adds to the stream.
        smallest_lean: The effect of a wrong scale or setting that would have been caught, as a share of the error.
        rounding_cost: How many times wider the declared roundings make the floor.
        routing_calls: The routers' close decisions that the engine took the other way.
        non_finite: The first NaN or infinity.
        mismatch: "shifted" if the rows are off by one position, "another_model", or "top_k" if a list of the
            likeliest tokens lacks some. "temperature", "truncation" and "greedy" are faults of sampling.
        cause: The name of a known bug that explains the fault.
        explanation: A sentence about the cause.
        faults: Every faulty site, with one expected and actual value, and its own cause and explanation.
        notes: Cautions.
        stages: The error over the floor by position, for each part of the model that was judged alone.
        pool: The verdict on all the positions together, for several sequences, rollouts or greedy tokens.
        sequence: Among several, the one that the positions and layers are of.
        packed_row: If that sequence was packed with others, the number of their row, in which the positions count.
        draft_convention: For a dump with a draft, the name of the sound convention that its engine follows.
        gradients: The verdict on a dump's gradients.
        exercises: For a server, the verdict on each kind of request.
        first_exercise: The first of those with a fault.
        token_mismatch: Where the engine's ids differ from those of the text.
        model: The model's name, if a command was given one.
        family: The model's family.
        activations: The declared rounding of what matrices read.
        kv: The declared rounding of the cache.
        state: The declared rounding of recurrent memories.
        device: What the reference ran on.
        product: How it made its products, as in `jaxref.products`.
        versions: Those of jaxref and its libraries.
    """

    judged_as: str
    judged_positions: int | None = None
    not_exercised: tuple[str, ...] = ()
    has_layers: bool
    first_position: int | None = None
    first_site: str | None = None
    suspect: str | None = None
    likely_site: str | None = None
    likely_factor: float | None = None
    likely_factor_error: float | None = None
    likely_fault: str | None = None
    error_over_floor: float | None = None
    worst_position_over_floor: float | None = None
    worst_channel_over_floor: float | None = None
    smallest_fault: float | None = None
    smallest_block_fault: float | None = None
    smallest_lean: float | None = None
    rounding_cost: float | None = None
    non_finite: NonFinite | None = None
    mismatch: str | None = None
    faults: tuple[FaultySite, ...] = ()
    stages: tuple[StageScores, ...] = ()
    pool: Pool | None = None
    sequence: int | None = None
    packed_row: int | None = None
    draft_convention: str | None = None
    gradients: GradientReport | None = None
    exercises: tuple[Exercise, ...] = ()
    first_exercise: str | None = None
    token_mismatch: TokenMismatch | None = None
    model: str | None = None
    family: str
    activations: str
    kv: str
    state: str
    device: str
    product: str
    versions: dict[str, str]

    def verdict_rows(self) -> Labelled:
        """Gives the printed report as pairs of a label and a text, without the cause."""
        headlines = [("verdict", self._headline())]
        if tokens := self.token_mismatch:
            logits = replace(self, verdict=tokens.logits_verdict)._headline()
            headlines = [("verdict", f"fault in the tokens: {tokens}"), ("logits", logits)]
        rows = listed("exercises", self.exercises, len(self.exercises))
        rows += self.pool.rows() if self.pool else []
        if self.suspect:
            rows += [("suspect", f"The error points to the {SUBLAYERS.get(self.suspect, self.suspect)} of that layer.")]
        rows += [("likely", self.likely_fault)] if self.likely_fault else []
        if self.error_over_floor is not None and self.worst_position_over_floor:
            position, channel = times(self.worst_position_over_floor), times(self.worst_channel_over_floor or 0)
            worst = f"{position} at the worst position, and {channel} on the worst channel"
            rows += [("error", f"{times_the_floor(self.error_over_floor)} at the median position, {worst}.")]
        rows += sensitivity(self._smallest_changes()) if self.verdict != "inconclusive" else []
        if self.not_exercised and self.verdict != "fault":
            advice = "A bug there would pass. `jaxref prompt` gives ids that reach everything."
            rows += [("coverage", f"Not exercised: {', '.join(self.not_exercised)}. {advice}")]
        rows = self._framed(headlines, rows + listed("rerouted", self.routing_calls, LISTED_CALLS))
        return rows + (self.gradients.rows("gradients") if self.gradients else [])

    def cause_rows(self) -> Labelled:
        """Gives pairs of a label and a text for the first fault's cause, and for the sites that have each fault."""
        lines = []
        for explanation in dict.fromkeys(each.explanation for each in self.faults):
            first, *others = (each for each in self.faults if each.explanation == explanation)
            sites = [each.site for each in others[:LISTED_SITES]] + ["and more"] * (len(others) > LISTED_SITES)
            own = [] if explanation in (None, self.explanation) else [first.cause and f"{first.cause}.", explanation]
            lines.append(" ".join(filter(None, [str(first), f"Also wrong: {', '.join(sites)}." * bool(sites), *own])))
        return super().cause_rows() + listed("faults", lines, LISTED_FAULTS)

    def _smallest_changes(self) -> list[str]:
        changes = []
        if self.smallest_block_fault is not None:
            changes.append(f"changed what one layer adds by {percent(self.smallest_block_fault)}")
        if self.smallest_fault is not None:
            changes.append(f"moved the logits by {self.smallest_fault:.2g} (root mean square) at most positions")
        if self.smallest_lean is not None:
            changes.append(f"was a wrong scale or setting that made {times(self.smallest_lean)} the rounding error")
        return changes

    def _headline(self) -> str:
        if self.gradients and self.verdict == "fault":
            return f"fault in the backward pass: {self.judged_as} explains the logits, but not the gradients"
        of_sequence = "" if self.sequence is None else f" of sequence {self.sequence}"
        if self.packed_row is not None:
            of_sequence = f" of packed row {self.packed_row}"
        if bad := self.non_finite:
            array = f"layer {bad.layer}" if bad.array == "layers" else bad.array
            array = f"the {array}" if array in ("embedding", "logits") else array
            return f"fault: {bad.value} in {array}{of_sequence}, at position {bad.position}, channel {bad.channel}"
        part = "the head" if self.first_layer is None else f"layer {self.first_layer}"
        place = f" in {part}" if self.has_layers else ""
        if self.first_exercise:
            place = f" in {EXERCISES[self.first_exercise]}"
        if self.first_site:
            place = " in the embedding" if self.first_site == "embedding" else f" at {self.first_site}"
        some = f"{self.judged_positions} of " * (self.judged_positions not in (None, self.tokens))
        extent = f"{self.judged_positions} positions" if self.exercises else f"{some}{self.tokens} tokens"
        fault = f"{place}, from position {self.first_position}{of_sequence or f' of {self.tokens}'}"
        if self.pool and not self.exercises:
            extent = f"{self.judged_positions} positions" + f" of {self.pool.sequences} sequences" * (
                self.pool.sequences > 1
            )
        if self.pool and self.first_position is None:
            fault = f"{place * bool(self.first_exercise)}, over {extent} together"
        return self._headline_of(self.judged_as, fault=fault, extent=f", over {extent}")

    def __repr__(self) -> str:
        return as_text(self.verdict_rows() + self.cause_rows())
