"""The reports that have a finding for each array: those of `check_grads` and `check_function`."""

from dataclasses import dataclass

from jaxref.diagnosis.findings import Finding
from jaxref.diagnosis.reports.parts import BaseReport, Labelled, ModelReport, as_text, listed, percent, sensitivity

LISTED = 4


@dataclass(frozen=True, repr=False, kw_only=True)
class GradientReport(ModelReport):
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

    faulty_tensors: list[str]
    tensors: dict[str, Finding]
    factor: float | None = None

    def rows(self, label: str = "verdict") -> Labelled:
        """Gives the printed report as pairs of a label and a text.

        Args:
            label: That of the first row.
        """
        count, faulty = f"{len(self.tensors)} gradient{'s' * (len(self.tensors) > 1)}", self.faulty_tensors
        place = "" if self.first_layer is None else f", from layer {self.first_layer} down"
        headline = self._headline_of(
            self.precision, fault=f" in {len(faulty)} of {count}{place}", extent=f", in {count}"
        )
        shown = faulty or sorted(self.tensors, key=lambda name: -self.tensors[name].share_of_limit)[:1]
        rows = listed("wrong" if faulty else "worst", [f"{name}: {self.tensors[name]}." for name in shown], LISTED)
        rows += _sensitivity(self.tensors) + listed("rerouted", self.routing_calls, LISTED)
        return self._framed([(label, headline)], rows) + self.cause_rows()

    def __repr__(self) -> str:
        return as_text(self.rows())


@dataclass(frozen=True, repr=False, kw_only=True)
class FunctionReport(BaseReport):
    """What `check_function` found. It prints as text.

    Attributes:
        verdict: "rounding", "fault", or "inconclusive" if too little could be judged.
        unjudged: What could not be judged, and what to send instead.
        precision: The precision that was declared.
        judged_as: The arithmetic that decided the verdict.
        faulty_results: The names of the wrong results.
        results: The figures for each result, by name.
        notes: Cautions.
    """

    judged_as: str
    faulty_results: list[str]
    results: dict[str, Finding]

    def __repr__(self) -> str:
        headline = self._headline_of(self.judged_as, fault=f" in {', '.join(self.faulty_results)}")
        rows = listed("results", [f"{name}: {finding}." for name, finding in self.results.items()], len(self.results))
        return as_text(self._framed([("verdict", headline)], rows + _sensitivity(self.results)))


def _sensitivity(findings: dict[str, Finding]) -> Labelled:
    sizes = [(each.smallest_fault, each.smallest_scale) for each in findings.values() if each.smallest_fault]
    ranges = [" to ".join(dict.fromkeys(map(percent, (min(each), max(each))))) for each in zip(*sizes, strict=True)]
    return sensitivity([f"changed an array by {ranges[0]}", f"its scale by {ranges[1]}"] if sizes else [])
