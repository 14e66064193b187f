"""What a report says besides its verdict: the error, what could have been seen, and the routes taken."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.diagnosis.judging import Judgement, differ
from jaxref.diagnosis.report import Report, StageScores, TakenRoute
from jaxref.diagnosis.simulator import Simulator, Stage, Trial

FAR_BELOW = 0.2  # times the floor


def with_figures(
    report: Report, simulator: Simulator, judgements: Sequence[Judgement], faulty: Sequence[Judgement]
) -> Report:
    deciding = faulty[0] if faulty else max(judgements, key=lambda each: each.scores.excess)
    return replace(
        report,
        judged_as=str(deciding.profile),
        error_over_floor=deciding.scores.median,
        worst_position_over_floor=float(deciding.scores.positions.max()),
        worst_channel_over_floor=float(deciding.scores.channels.max()),
        smallest_fault=float(np.median(_smallest_changes(judgements[-1]))),
        smallest_block_fault=max(filter(None, map(_smallest_block_fault, judgements)), default=None),
        routing_calls=tuple(_taken_routes(simulator, judgements)),
        notes=(*report.notes, *_notes(judgements, deciding)),
        stages=tuple(_stage_scores(each, any(each is other for other in faulty)) for each in judgements),
    )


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
        trial = Trial(routes={layer: each.routes for layer, each in routings.items()})
        routings = simulator.run(blocks, trial).routings
    return taken_routes(routings)


def taken_routes(routings: Mapping[int, Any]) -> Iterator[TakenRoute]:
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
