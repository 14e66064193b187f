"""What a report says besides its verdict: the error, what could have been seen, and the routes taken."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.diagnosis.dumps.sites import stream_after
from jaxref.diagnosis.engine.simulator import Stage, Trial
from jaxref.diagnosis.floors.judgement import Judgement, routes_of, row_sizes
from jaxref.diagnosis.floors.routes import taken_routes
from jaxref.diagnosis.floors.scores import difference
from jaxref.diagnosis.precisions import F32_UNIT, Precision
from jaxref.diagnosis.reports.forward import Report, StageScores
from jaxref.diagnosis.reports.parts import TakenRoute
from jaxref.hooks.modes import EXACT

FAR_BELOW = 0.2  # times the floor
REPETITIVE = 0.1  # independent rows, as a share of all
PROBED_ROWS, PROBED_STAGES = 64, 4  # by which two floors are compared
NO_WIDER = 1.2


def with_figures(report: Report, judgements: Sequence[Judgement], faulty: Sequence[Judgement]) -> Report:
    deciding = faulty[0] if faulty else max(judgements, key=lambda each: each.scores.excess)
    last, notes = judgements[-1], list(_notes(judgements, deciding))
    cost = None if last.standard.profile.roundings == EXACT else _widening(judgements, roundings=EXACT, narrows=True)
    if cost is not None:
        notes.append(
            f"The declared roundings make the expected rounding error {cost:.2g} times as large. "
            "A fault must be that much larger to show."
        )
    wide = [each for each in judgements if _may_be_through_blas(each)]
    if wide and not faulty and (times := _widening(wide, through_blas=True)) > NO_WIDER:
        notes.append(
            f"This verdict allows for llama.cpp's rounded activations, and so for {times:.2g} times the error of a "
            "batch through BLAS. If the engine used BLAS, declare llama.cpp-blas, and if not, llama.cpp-no-blas."
        )
    return replace(
        report,
        judged_as=str(deciding.standard.profile),
        error_over_floor=deciding.scores.median,
        worst_position_over_floor=float(deciding.scores.positions.max()),
        worst_channel_over_floor=float(deciding.scores.channels.max()),
        smallest_fault=float(np.median(_smallest_changes(last))) if last.stage.end == "logits" else None,
        smallest_block_fault=max(filter(None, map(_smallest_block_fault, judgements)), default=None),
        rounding_cost=cost,
        routing_calls=tuple(_taken_routes(judgements)),
        notes=(*report.notes, *notes),
        stages=tuple(_stage_scores(each, any(each is other for other in faulty)) for each in judgements),
    )


def _smallest_changes(judgement: Judgement) -> np.ndarray:
    """At each judged position, the change that would bring the median position of a sound engine to its limit."""
    own = min(judgement.scores.median, 1.0)
    return np.sqrt(judgement.scores.limits["median"] ** 2 - own**2) * judgement.floor_sizes[judgement.scores.judged]


def _smallest_block_fault(judgement: Judgement) -> float | None:
    if judgement.added_sizes is None or judgement.stage.substitutes:
        return None
    with np.errstate(over="ignore"):  # what a block adds can be lost in a huge value
        return float(np.median(_smallest_changes(judgement) / np.maximum(judgement.added_sizes, 1e-300)))


def _may_be_through_blas(judgement: Judgement) -> bool:
    profile = judgement.standard.profile
    return profile.precision == Precision.LLAMA_CPP and profile.narrows and not profile.through_blas


def _widening(judgements: Sequence[Judgement], **finer: Any) -> float:
    """The floor over that of a profile with these changes, in the worst of a few stages."""

    def ratio(judgement: Judgement) -> float:
        rows, simulator = judgement.scores.judged[:PROBED_ROWS], judgement.standard.simulator
        stage = judgement.stage.until(judgement.stage.first_position + rows[-1] + 1)
        trial = Trial(profile=replace(judgement.standard.profile, **finer), seed=1)
        if simulator.spec.routers:
            exact = simulator.run(stage, Trial())
            noisy = simulator.run(stage, replace(trial, routes=routes_of(exact.routings)))
        else:
            exact, noisy = simulator.run_all(stage, [Trial(), trial])
        sizes = row_sizes(difference(noisy.values, exact.values, stage.output), stage.output.known)[rows]
        return float(np.median(judgement.floor_sizes[rows]) / np.median(sizes)) if np.median(sizes) else 1.0

    ends = [each for each in judgements if each.stage.end != "site" and each.stage.places] or judgements[-1:]
    return max(1.0, *(ratio(ends[int(at)]) for at in np.unique(np.linspace(0, len(ends) - 1, PROBED_STAGES).round())))


def _taken_routes(judgements: Sequence[Judgement]) -> Iterator[TakenRoute]:
    """Where the engine's routes are not those of one float64 run, which has taken the engine's earlier ones."""
    routings = {layer: routing for each in judgements for layer, routing in each.exact.routings.items()}
    if routings and len(judgements) > 1:
        # A block that is fed the engine's input agrees with the engine on most near calls, which hides them.
        last = next(each.stage for each in reversed(judgements) if each.stage.layers)
        blocks = replace(last, layers=range(last.layers.stop), end="stream", input=None, site=None, substitutes={})
        return taken_routes(judgements[0].standard.simulator.start(blocks, Trial(routes=routes_of(routings))).routings)
    return taken_routes(routings)


def _notes(judgements: Sequence[Judgement], deciding: Judgement) -> Iterator[str]:
    profile = deciding.standard.profile
    if any(judgement.standard.routes_free for judgement in judgements):
        yield (
            "Rounding sends too many tokens to other experts to follow each one, so the expected rounding error "
            "includes such changes. A dump with layers shows smaller faults."
        )
    if max(judgement.scores.median for judgement in judgements) < FAR_BELOW and profile.unit > F32_UNIT:
        yield (
            "The error is far smaller than expected. "
            "If the engine is more precise than you declared, declare that, and smaller faults will show."
        )
    if (scores := deciding.scores).independent_rows < REPETITIVE * len(scores.judged):
        yield "The tokens repeat, and so do their errors, which widens the limits. Varied text shows smaller faults."
    if deciding.faulty and np.abs(deciding.stage.output.array).max() > 1e30 and deciding.stage.end == "logits":
        yield "If the engine masks tokens with the lowest finite number, write -inf there, which means unknown."
    if deciding.faulty and profile.through_blas and profile.precision == Precision.LLAMA_CPP:
        yield (
            "The errors do not follow the rounding of activations on llama.cpp's CPU backend, so this was judged as a "
            "batch through BLAS. If the engine rounds them in another way, declare llama.cpp-no-blas."
        )
    if len(deciding.stage.tokens) < max(len(judgement.stage.tokens) for judgement in judgements):
        yield f"Positions from {len(deciding.stage.tokens)} on may not have gone through BLAS, and pass as llama.cpp."
    if deciding.faulty and deciding.stage.first_position and not deciding.scores.onset:
        yield f"The dump has nothing before position {deciding.stage.first_position}, so the fault may begin earlier."


def _stage_scores(judgement: Judgement, faulty: bool) -> StageScores:
    scores, stage = judgement.scores, judgement.stage
    pairs = zip(scores.positions, scores.terms, strict=True)
    rounded = tuple(float(f"{score:.3g}") if terms else None for score, terms in pairs)
    return StageScores(_name(stage), stage.first_position, scores.limits["position"], faulty, rounded)


def _name(stage: Stage) -> str:
    if stage.end == "logits":
        return "logits" if stage.layers else "head"
    whole_block = stage.site == stream_after(stage.layer) or (stage.end == "normed" and len(stage.layers) == 1)
    return f"layer {stage.layers[-1]}" if whole_block else stage.site or ""
