"""The gradients in a dump: its arrays named grad/NAME."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxref.diagnosis.backward.check import report_on
from jaxref.diagnosis.dumps.padding import Padding
from jaxref.diagnosis.dumps.values import without_batch
from jaxref.diagnosis.engine.simulator import OnRun
from jaxref.diagnosis.precisions import Precision
from jaxref.diagnosis.reports.backward import GradientReport
from jaxref.diagnosis.reports.forward import Report
from jaxref.diagnosis.reports.parts import verdict_of
from jaxref.errors import InputError
from jaxref.model import Model
from jaxref.subject import Subject

NOT_MODELLED = (
    "The gradients were not judged, since the backward pass of this arithmetic is not modelled. Leave them out, or "
    "check a run in f32, f16 or bf16 that has no further roundings."
)


@dataclass(frozen=True)
class GradientDump:
    tokens: np.ndarray
    grads: dict[str, np.ndarray]
    mask: np.ndarray | None

    @classmethod
    def of(cls, tokens: np.ndarray, grads: dict[str, np.ndarray], mask: Any, attention_mask: Any) -> "GradientDump":
        tokens = without_batch("tokens", tokens, 1)
        padding = Padding.of(attention_mask, len(tokens))
        if mask is not None and padding.length < len(tokens):
            weights = without_batch("mask", mask, 1)
            mask = weights[padding.start : padding.stop]
            if len(weights) != len(tokens) or np.count_nonzero(mask) < np.count_nonzero(weights):
                raise InputError("mask must have a weight for each token, which is 0 wherever attention_mask is")
        return cls(padding.removed("tokens", tokens), grads, mask)

    def report(
        self, subject: Subject, precision: Precision, cause: bool, on_run: OnRun, routes: Any = ()
    ) -> GradientReport:
        model = Model.from_source(subject.spec, subject.source)
        return report_on(model, self.tokens, self.grads, precision, self.mask, cause, routes, on_run)

    def added_to(self, forward: Report, subject: Subject, cause: bool, on_run: OnRun) -> Report:
        """The report on the whole dump. The backward pass starts from the routes that the forward one showed."""
        if forward.verdict == "fault":
            note = "The dump's gradients were not judged, since its forward pass is faulty already."
            return replace(forward, notes=(*forward.notes, note))
        precision = Precision(forward.precision)
        if precision.is_llama_cpp or {forward.activations, forward.kv, forward.state} != {"exact"}:
            return replace(forward, verdict="inconclusive", unjudged=(*forward.unjudged, NOT_MODELLED))
        found = self.report(subject, precision, cause, on_run, forward.routing_calls)
        verdict = verdict_of(found.verdict == "fault", forward.unjudged or found.unjudged)
        return replace(forward, gradients=found, verdict=verdict, first_layer=found.first_layer, cause=found.cause)
