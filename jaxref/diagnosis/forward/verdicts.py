"""Judges every stage of a dump, by the declared arithmetic or by a finer one that the dump shows."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxref.diagnosis.engine.simulator import Simulator
from jaxref.diagnosis.floors.judgement import Judgement, Standard, measure
from jaxref.diagnosis.floors.routes import confirmed, with_likely_routes
from jaxref.diagnosis.forward.blas import through_blas
from jaxref.diagnosis.forward.leans import leaning_in
from jaxref.diagnosis.forward.sections import with_sections
from jaxref.diagnosis.forward.stages import Stretch
from jaxref.diagnosis.forward.truncation import with_truncation
from jaxref.diagnosis.leaning.search import Leaning
from jaxref.diagnosis.precisions import Profile
from jaxref.errors import CheckpointError

SUSPECT = 0.8  # of the limits, fitted: once there is a fault, an earlier stage of its kind this near to them shares it


class Judged(NamedTuple):
    judgements: list[Judgement]
    leanings: list[Leaning]  # of the stretches up to the first that leans or is faulty


def judge_stages(simulator: Simulator, stretches: Sequence[Stretch], profile: Profile, peers: int = 1) -> Judged:
    """`peers` counts the dumps that are judged, any of which could be worst."""
    standard, judgements = Standard(simulator, profile, peers * sum(map(len, stretches))), list[Judgement]()
    leanings, settled = list[Leaning | None](), False
    for stretch in stretches:
        own = list[Judgement]()
        for judgement in _judge_stretch(standard, stretch):
            if judgement.finite:
                own.append(judgement)
            elif not any(each.faulty for each in (*judgements, *own)):  # or the model has been fed what a fault made
                raise CheckpointError(
                    "the model's own output is not finite on this dump's input, so nothing can be judged"
                )
        if own and not settled:
            faulty = [each for each in own if each.faulty][:1]
            leanings.append(leaning := leaning_in(faulty or own, faulty=bool(faulty)))
            settled = bool(faulty or (leaning and leaning.lean))
        judgements += [each if each.scores.excess > SUSPECT else each.without_arrays() for each in own]
    return Judged(judgements, list(filter(None, leanings)))


def _judge_stretch(standard: Standard, stretch: Stretch) -> Iterator[Judgement]:
    """One measurement serves all the stages, until one of them shows that the engine took other routes."""
    measured, after_fault = measure(standard, stretch), False
    for number, stage in enumerate(stretch):
        judgement = first = next(measured)
        if first.finite and not after_fault and (first.faulty or stage is stretch[-1]):
            judgement = confirmed(stage, with_likely_routes(stage, first))
        if judgement is not first and not judgement.faulty and stage is not stretch[-1]:
            measured = measure(judgement.standard, stretch[number + 1 :])
        after_fault |= judgement.faulty
        if not (judgement.faulty or stage.end == "site"):
            judgement = with_sections(with_truncation(judgement))
        yield judgement if judgement.faulty or stage.end == "site" else through_blas(stage, judgement)


def strain_of(judged: Judged) -> float:
    """The largest error over the floor at a stage's median position. It is infinite if there is a fault."""
    if any(each.lean for each in judged.leanings):
        return math.inf
    return max((math.inf if each.faulty else each.scores.median for each in judged.judgements), default=0.0)


def faulty_stages(judgements: Sequence[Judgement]) -> list[Judgement]:
    """From the first that is wrong. One fault often lies in every layer, and shows more in some than in others."""

    def kind(judgement: Judgement) -> str:
        stage = judgement.stage
        return judgement.standard.simulator.sites[stage.site or ""][1].name if stage.end == "site" else "stream"

    kinds = {kind(each) for each in judgements if each.faulty}
    suspects = [each for each in judgements if each.scores.excess > SUSPECT and kind(each) in kinds]
    return suspects[:1] + [each for each in suspects[1:] if each.faulty]
