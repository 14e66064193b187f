"""From a dump to a report."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.diagnosis.asked_roundings import notes_on_roundings
from jaxref.diagnosis.causes import find_cause
from jaxref.diagnosis.dumps import Dump, as_dump, first_non_finite
from jaxref.diagnosis.judging import Judgement
from jaxref.diagnosis.noise import Profile
from jaxref.diagnosis.precisions import Precision
from jaxref.diagnosis.report import Report
from jaxref.diagnosis.sensitivity import with_figures
from jaxref.diagnosis.simulator import OnRun, Simulator
from jaxref.diagnosis.stages import judge_stage, mismatch, stages_of
from jaxref.errors import CapacityError, CheckpointError, InputError
from jaxref.hooks.modes import EXACT, Activations, Arithmetic, KVStorage, StateStorage, as_mode
from jaxref.model import Model
from jaxref.precision import in_x64
from jaxref.reference import Reference, setting_of
from jaxref.running.executor import Executor
from jaxref.running.residence import Residence
from jaxref.running.store import WeightStore
from jaxref.subject import device_name, versions

SUSPECT = 0.8  # of the limits: once there is a fault, an earlier block this near to them is taken to share it


def check(
    model: Model | Reference,
    tokens: Any,
    logits: Any,
    layers: Any = None,
    *,
    precision: Precision | str,
    activations: Activations | str | None = None,
    kv: KVStorage | str | None = None,
    state: StateStorage | str | None = None,
    cause: bool = True,
) -> Report:
    """Whether an engine's `logits` differ from float64 by more than rounding in `precision` would make them.

    `logits` are those of every position, or of the last ones. `layers` is the residual stream after each block, or
    transformers' `hidden_states`. A Reference brings its roundings, context and budget, and is left as it is.

    >>> report = jaxref.check(model, tokens, out.logits, out.hidden_states, precision="bf16")
    >>> report.verdict, report.first_layer, report.cause
    ('fault', 11, 'attention_scale')
    """
    if not isinstance(model, Model | Reference):
        raise InputError(f"check needs a Model, as from jaxref.load, or a Reference; got a {type(model).__name__}")
    weights, arithmetic, context = setting_of(model) if isinstance(model, Reference) else (model, EXACT, None)
    modes = {"activations": activations, "kv": kv, "state": state}
    arithmetic = replace(arithmetic, **{name: mode for name, mode in modes.items() if mode is not None})
    inquiry = Inquiry(weights, as_dump(model.spec, tokens, logits, layers), precision, arithmetic, context)
    report = inquiry.verdict()
    return inquiry.with_cause(report) if cause else report


class Inquiry:
    """The two steps of a check, apart, so that a command can print the verdict while it looks for the cause."""

    def __init__(
        self, weights: Model | WeightStore, dump: Dump, precision: str, arithmetic: Arithmetic, context: int | None
    ) -> None:
        dump = replace(dump, notes=(*dump.notes, *notes_on_roundings(weights, arithmetic)))
        self._dump, self._arithmetic = dump, arithmetic
        self._profile = Profile(as_mode(Precision, precision, "precision"), narrows=arithmetic.activations == "exact")
        if context is not None and len(dump.tokens) > context:
            raise CapacityError(f"the dump's {len(dump.tokens)} tokens exceed the declared context of {context}")
        executor = Executor(Residence.of(weights)) if isinstance(weights, Model) else weights.executor
        self._simulator = Simulator(executor, arithmetic, context or len(dump.tokens))
        self._faulty: list[Judgement] = []
        if limit := weights.spec.short_context:
            length, origin = (context, "the declared context") if context else (len(dump.tokens), "the dump's length")
            note = f"LongRope's {'long' if length > limit else 'short'} factors were used, since {origin} is {length}"
            self._dump = replace(dump, notes=(*dump.notes, f"{note} and the short ones hold to {limit}."))

    @in_x64
    def verdict(self, on_run: OnRun = lambda share: None) -> Report:
        simulator, dump = self._simulator, self._dump
        simulator.on_run = on_run
        report = Report(
            verdict="rounding",
            precision=str(self._profile),
            judged_as=str(self._profile),
            tokens=len(dump.tokens),
            has_layers=bool(dump.layers),
            notes=dump.notes,
            family=simulator.spec.family,
            device=device_name(),
            versions=versions(),
            **{name: str(mode) for name, mode in vars(self._arithmetic).items()},  # type: ignore[arg-type]
        )
        if bad := first_non_finite(dump):
            layer = 0 if bad.array == "embedding" else bad.layer
            return replace(report, verdict="fault", first_position=bad.position, first_layer=layer, non_finite=bad)

        stages = stages_of(simulator, dump)
        judgements = [_deciding(judge_stage(simulator, stage, self._profile, len(stages))) for stage in stages]
        if any(judgement.faulty for judgement in judgements):
            first = next(number for number, each in enumerate(judgements) if each.scores.excess > SUSPECT)
            self._faulty = [judgements[first], *(each for each in judgements[first + 1 :] if each.faulty)]
        report = with_figures(report, simulator, judgements, self._faulty)
        if not self._faulty:
            return report
        name, sentence = mismatch(simulator, dump) or (None, None)
        if name == "another_model" and len(self._faulty) < len(stages):
            name = sentence = None
        stage = self._faulty[0].stage
        position = min(each.stage.first_position + each.scores.onset for each in self._faulty)
        # What the fault has reached is routed otherwise because of it.
        calls = [call for call in report.routing_calls if call.position < position or call.layer < stage.layers.start]
        layer = None if not dump.layers or stage.end == "logits" else stage.layers.start
        report = replace(report, verdict="fault", first_position=position, first_layer=layer)
        return replace(report, routing_calls=tuple(calls), mismatch=name, explanation=sentence)

    @in_x64
    def with_cause(self, report: Report, on_run: OnRun = lambda share: None) -> Report:
        self._simulator.on_run = on_run
        if not self._faulty or report.mismatch == "shifted":
            return report
        if (cause := find_cause(self._simulator, self._faulty)) is None:
            return replace(report, explanation=report.explanation or "None of the usual faults fits.")
        # transformers' last hidden state has been through the final norm, which belongs to the head.
        first_layer = None if cause.only_in_head else report.first_layer
        return replace(report, cause=cause.name, explanation=cause.sentence, mismatch=None, first_layer=first_layer)


def _deciding(judgements: Sequence[Judgement]) -> Judgement:
    """Of one stage by ever finer arithmetics: the first that finds a fault, or else the finest."""
    for judgement in judgements:
        if not (np.isfinite(judgement.exact.values).all() and np.isfinite(judgement.floor).all()):
            raise CheckpointError("the model's own output is not finite on this dump's input, so nothing can be judged")
    return next((judgement for judgement in judgements if judgement.faulty), judgements[-1])
