"""What `check_grads` found, as attributes, as JSON and as text."""

from dataclasses import asdict, dataclass
from typing import Any

from jaxref.diagnosis.findings import Finding, sensitivity_rows
from jaxref.diagnosis.reports.parts import INCONCLUSIVE, TakenRoute, Verdict, as_text, beyond_rounding, listed, no_fault

LISTED = 4


@dataclass(frozen=True, repr=False, kw_only=True)
class GradientReport:
    """What `check_grads` found. It prints as text.

    Attributes:
        verdict: "rounding", "fault", or "inconclusive" if too little could be judged.
        unjudged: What could not be judged, and what to send instead.
        precision: The precision that was declared.
        tokens: How many tokens the engine read.
        first_layer: The highest layer with a wrong gradient, where a backward pass meets the fault first. None if only
            the embedding, the final norm or the head is wrong.
        faulty_tensors: The names of the wrong gradients, from the head down.
        tensors: The figures for each gradient, by name.
        cause: "scale" or "missing_path", if undoing that leaves only rounding.
        factor: The wrong scale.
        explanation: A sentence about the cause.
        routing_calls: The routers' close decisions that the engine took the other way.
        notes: What limits the verdict.
    """

    verdict: Verdict
    unjudged: tuple[str, ...] = ()
    precision: str
    tokens: int
    first_layer: int | None
    faulty_tensors: list[str]
    tensors: dict[str, Finding]
    cause: str | None = None
    factor: float | None = None
    explanation: str | None = None
    routing_calls: tuple[TakenRoute, ...] = ()
    notes: tuple[str, ...] = ()

    def as_dict(self) -> dict[str, Any]:
        """Gives the attributes as plain dicts and sequences, for JSON."""
        return asdict(self)

    def rows(self, label: str = "verdict") -> list[tuple[str, str]]:
        """Gives the printed report as pairs of a label and a text.

        Args:
            label: That of the first row.
        """
        count, faulty = f"{len(self.tensors)} gradient{'s' * (len(self.tensors) > 1)}", self.faulty_tensors
        headline = INCONCLUSIVE if self.unjudged else f"{no_fault(self.precision)}, in {count}"
        if faulty:
            place = "" if self.first_layer is None else f", from layer {self.first_layer} down"
            headline = f"fault in {len(faulty)} of {count}{place}: {beyond_rounding(self.precision)}"
        shown = faulty or sorted(self.tensors, key=lambda name: -self.tensors[name].share_of_limit)[:1]
        rows = [(label, headline), *(("unjudged", each) for each in self.unjudged)]
        rows += listed("wrong" if faulty else "worst", [f"{name}: {self.tensors[name]}." for name in shown], LISTED)
        rows += sensitivity_rows(self.tensors) + listed("rerouted", self.routing_calls, LISTED)
        rows += [("note", note) for note in self.notes]
        if self.explanation:
            rows.append(("cause", f"{self.cause}. {self.explanation}" if self.cause else self.explanation))
        return rows

    def __repr__(self) -> str:
        return as_text(self.rows())
