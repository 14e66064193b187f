"""What `check_function` found, as attributes, as JSON and as text."""

from dataclasses import asdict, dataclass
from typing import Any

from jaxref.diagnosis.findings import Finding, sensitivity_rows
from jaxref.diagnosis.reports.parts import INCONCLUSIVE, Verdict, as_text, beyond_rounding, listed, no_fault


@dataclass(frozen=True, repr=False, kw_only=True)
class FunctionReport:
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

    verdict: Verdict
    unjudged: tuple[str, ...] = ()
    precision: str
    judged_as: str
    faulty_results: list[str]
    results: dict[str, Finding]
    notes: tuple[str, ...] = ()

    def as_dict(self) -> dict[str, Any]:
        """Gives the attributes as plain dicts and sequences, for JSON."""
        return asdict(self)

    def __repr__(self) -> str:
        headline = INCONCLUSIVE if self.unjudged else no_fault(self.judged_as)
        if self.faulty_results:
            headline = f"fault in {', '.join(self.faulty_results)}: {beyond_rounding(self.judged_as)}"
        results = [f"{name}: {finding}." for name, finding in self.results.items()]
        rows = [("verdict", headline), *(("unjudged", each) for each in self.unjudged)]
        rows += listed("results", results, len(results))
        return as_text(rows + sensitivity_rows(self.results) + [("note", note) for note in self.notes])
