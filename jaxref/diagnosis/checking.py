"""From a dump to a report."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.arithmetic.modes import EXACT, Activations, Arithmetic, KVStorage, StateStorage, as_mode
from jaxref.diagnosis import mishaps
from jaxref.diagnosis.causes import find_cause
from jaxref.diagnosis.dumps import Dump, as_dump
from jaxref.diagnosis.judging import Judgement, differ
from jaxref.diagnosis.noise import Profile
from jaxref.diagnosis.precisions import Precision
from jaxref.diagnosis.report import Report, StageScores, TakenRoute
from jaxref.diagnosis.simulator import OnRun, Simulator, Stage, Trial
from jaxref.diagnosis.stages import judge_stage, stages_of
from jaxref.errors import CapacityError, CheckpointError, InputError
from jaxref.evaluation.subject import device_name, versions
from jaxref.model import Model
from jaxref.precision import in_x64
from jaxref.reference import Reference, setting_of
from jaxref.running.driver import Resident
from jaxref.running.streaming import WeightStore

SUSPECT = 0.8  # of the limits: once there is a fault, an earlier block this near to them is taken to share it
FAR_BELOW = 0.2  # times the floor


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
        self,
        weights: Model | WeightStore,
        dump: Dump,
        precision: Precision | str,
        arithmetic: Arithmetic,
        context: int | None,
    ) -> None:
        self._dump, self._arithmetic = dump, arithmetic
        self._profile = Profile(as_mode(Precision, precision, "precision"), narrows=arithmetic.activations == "exact")
        if context is not None and len(dump.tokens) > context:
            raise CapacityError(f"the dump's {len(dump.tokens)} tokens exceed the declared context of {context}")
        driver = Resident(weights) if isinstance(weights, Model) else weights.driver
        self._simulator = Simulator(driver, weights.layout, arithmetic, context or len(dump.tokens))
        self._faulty: list[Judgement] = []

    @in_x64
    def verdict(self, on_run: OnRun = lambda share: None) -> Report:
        simulator = self._simulator
        simulator.on_run = on_run
        dump = self._dump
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
        if bad := mishaps.first_non_finite(dump):
            layer = 0 if bad.array == "embedding" else bad.layer
            return replace(report, verdict="fault", first_position=bad.position, first_layer=layer, non_finite=bad)

        stages = stages_of(simulator, dump)
        judgements = [_deciding(judge_stage(simulator, stage, self._profile, len(stages))) for stage in stages]
        if any(judgement.faulty for judgement in judgements):
            first = next(number for number, each in enumerate(judgements) if each.scores.excess > SUSPECT)
            self._faulty = [judgements[first], *(each for each in judgements[first + 1 :] if each.faulty)]
        report = self._with_figures(report, judgements)
        if not self._faulty:
            return report
        name, sentence = mishaps.mismatch(simulator, dump) or (None, None)
        if name == "another_model" and len(self._faulty) < len(stages):
            name = sentence = None
        stage = self._faulty[0].stage
        position = min(each.stage.first_position + each.scores.onset for each in self._faulty)
        # What the fault has reached is routed otherwise because of it.
        calls = [call for call in report.routing_calls if call.position < position or call.layer < stage.layers.start]
        return replace(
            report,
            verdict="fault",
            first_position=position,
            routing_calls=tuple(calls),
            first_layer=None if not dump.layers or stage.end == "logits" else stage.layers.start,
            mismatch=name,
            explanation=sentence,
        )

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

    def _with_figures(self, report: Report, judgements: list[Judgement]) -> Report:
        deciding = self._faulty[0] if self._faulty else max(judgements, key=lambda each: each.scores.excess)
        blocks = [_smallest_block_fault(each) for each in judgements if each.stage.input and each.stage.layers]
        return replace(
            report,
            judged_as=str(deciding.profile),
            error_over_floor=deciding.scores.median,
            worst_position_over_floor=float(deciding.scores.positions.max()),
            worst_channel_over_floor=float(deciding.scores.channels.max()),
            smallest_fault=float(np.median(_smallest_changes(judgements[-1]))),
            smallest_block_fault=max(filter(None, blocks), default=None),
            routing_calls=tuple(_taken_routes(self._simulator, judgements)),
            notes=(*report.notes, *_notes(judgements, deciding)),
            stages=tuple(_stage_scores(each, any(each is other for other in self._faulty)) for each in judgements),
        )


def _deciding(judgements: Sequence[Judgement]) -> Judgement:
    """Of one stage by ever finer arithmetics: the first that finds a fault, or else the finest."""
    for judgement in judgements:
        if not (np.isfinite(judgement.exact.values).all() and np.isfinite(judgement.floor).all()):
            raise CheckpointError("the model's own output is not finite on this dump's input, so nothing can be judged")
    return next((judgement for judgement in judgements if judgement.faulty), judgements[-1])


def _root_mean_square(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(np.square(rows, dtype=np.float64), axis=1))


def _smallest_changes(judgement: Judgement) -> np.ndarray:
    """At each position, the change that would bring the median position of a sound engine to its limit."""
    own = min(judgement.scores.median, 1.0)
    return np.sqrt(judgement.scores.limits["median"] ** 2 - own**2) * _root_mean_square(judgement.floor)


def _smallest_block_fault(judgement: Judgement) -> float | None:
    if judgement.stage.input is None or judgement.stage.end != "stream":
        return None
    added = _root_mean_square(judgement.exact.values - judgement.stage.input.array)
    return float(np.median(_smallest_changes(judgement) / np.maximum(added, 1e-300)))


def _taken_routes(simulator: Simulator, judgements: Sequence[Judgement]) -> Iterator[TakenRoute]:
    """Where the engine's routes are not those of one float64 run, which has taken the engine's earlier ones."""
    routings = {layer: routing for each in judgements for layer, routing in each.exact.routings.items()}
    if routings and len(judgements) > 1:
        # A block that is fed the engine's input agrees with the engine on most near calls, which hides them.
        last = next(each.stage for each in reversed(judgements) if each.stage.layers)
        blocks = replace(last, layers=range(last.layers.stop), end="stream", input=None)
        routings = simulator.run(
            blocks, Trial(routes={layer: each.routes for layer, each in routings.items()})
        ).routings
    for layer, routing in routings.items():
        for position in np.flatnonzero(differ(routing.routes, routing.preferred)):
            expected, taken = (tuple(sorted(each[position].tolist())) for each in (routing.preferred, routing.routes))
            yield TakenRoute(layer, int(position), float(routing.margin[position].min()), expected, taken)


def _notes(judgements: Sequence[Judgement], deciding: Judgement) -> Iterator[str]:
    if any(judgement.routes_free for judgement in judgements):
        yield "Rounding reroutes too many tokens to follow, so the floor includes that. A dump with layers is sharper."
    if max(judgement.scores.median for judgement in judgements) < FAR_BELOW and deciding.profile.precision in (
        "f16",
        "bf16",
    ):
        yield "The error is far below this floor. If the engine is more precise than declared, a finer check sees more."
    if len(deciding.stage.tokens) < max(len(judgement.stage.tokens) for judgement in judgements):
        yield f"Positions from {len(deciding.stage.tokens)} on did not go through BLAS, and pass as llama.cpp."
    if deciding.faulty and deciding.stage.first_position and not deciding.scores.onset:
        yield f"The dump has no logits before position {deciding.stage.first_position}, so the fault may begin earlier."


def _stage_scores(judgement: Judgement, faulty: bool) -> StageScores:
    scores, stage = judgement.scores, judgement.stage
    rounded = tuple(float(f"{score:.3g}") for score in scores.positions)
    return StageScores(_name(stage), stage.first_position, scores.limits["position"], faulty, rounded)


def _name(stage: Stage) -> str:
    if stage.end == "logits":
        return "logits" if stage.layers else "head"
    return f"layer {stage.layers.start}" if stage.layers else "embedding"
