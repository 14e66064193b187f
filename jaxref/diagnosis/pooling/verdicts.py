"""Adds the verdict on all the positions together to a report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxref.diagnosis.pooling.evidence import ODDS, SOUND, Choices, Errors, Evidence, Fit
from jaxref.diagnosis.reports.forward import Report
from jaxref.diagnosis.reports.parts import Pool, SequenceGap, verdict_of

LISTED = 3
ALONE = 2 * SOUND  # times the floor. One sequence's errors have more in common than those of many
COARSEST = 0.5  # of the logits' spread. A check that could miss such a change has shown too little


def with_pool(report: Report, evidence: Sequence[Evidence | None], numbers: Sequence[int] | None = None) -> Report:
    """`numbers` says which sequence each piece of evidence is of, if not the one in its own place."""
    numbered = list(zip(numbers or range(len(evidence)), evidence, strict=True))
    for kind in (Errors, Choices):
        if own := {number: each for number, each in numbered if isinstance(each, kind)}:
            report = _with_kind(report, own, from_tokens=kind is Choices)
    return report


def _with_kind(report: Report, evidence: Mapping[int, Evidence], *, from_tokens: bool) -> Report:
    """The figures are those of the first kind, unless only the second finds a fault."""
    fit, alone = Fit.of([*evidence.values()]), {number: Fit.of([each]) for number, each in evidence.items()}
    ranked = sorted(alone, key=lambda number: (-alone[number].odds(), -alone[number].over_floor))
    worst = [SequenceGap(number, alone[number].over_floor, *_gaps(alone[number])) for number in ranked[:LISTED]]
    positions = sum(len(each.positions) for each in evidence.values())
    pool = Pool(len(evidence), positions, from_tokens, fit.faulty, fit.over_floor, *_gaps(fit), tuple(worst))
    earlier = report.verdict == "fault"
    if from_tokens and not earlier:
        report = _with_wrong_choice(report, evidence, alone, ranked[0])
    faulty = fit.faulty or report.verdict == "fault"
    if report.pool and (earlier or not faulty):
        return report
    smallest, unjudged, notes = fit.smallest_fault, report.unjudged, report.notes
    if not faulty and smallest > COARSEST * np.median([each.spread for each in evidence.values()]):
        advice = "more tokens, of text that is hard to predict, or log-probabilities" if from_tokens else "more tokens"
        unjudged += (f"Even a large fault could hide in these {positions} positions. Give {advice}.",)
    if from_tokens and smallest < math.inf:
        weaker = smallest / fit.smallest_by_log_probabilities
        notes += (
            "This was judged from tokens alone, in which a fault shows only where it changes a choice. The chosen "
            f"tokens' log-probabilities would show one that is {weaker:.2g} times smaller.",
        )
    known = [each for each in (report.smallest_fault, smallest) if each is not None and each < math.inf]
    report = replace(report, pool=pool, smallest_fault=min(known, default=None), notes=notes, unjudged=unjudged)
    return replace(report, verdict=verdict_of(faulty, unjudged or report.verdict == "inconclusive"))


def _gaps(fit: Fit) -> tuple[float, float]:
    gaps, expected = zip(*((each.gaps, each.expected) for each in fit.evidence), strict=True)
    return float(np.concatenate(gaps).mean()), float(np.concatenate(expected).mean())


def _with_wrong_choice(report: Report, evidence: Mapping[int, Evidence], alone: dict[int, Fit], worst: int) -> Report:
    """One token, or one sequence, can be beyond doubt though the rest hide it in the pool."""
    positions = sum(len(each.positions) for each in evidence.values())
    for number, each in evidence.items():
        assert isinstance(each, Choices)
        wrong = each.surprises(ALONE) > ODDS + math.log(positions)
        if not wrong.any() and number == worst and alone[number].odds(ALONE) > ODDS + math.log(len(evidence)):
            wrong = each.surprises(ALONE) == each.surprises(ALONE).max()
        if wrong.any():
            position = int(each.positions[row := int(wrong.argmax())])
            sentence = (
                f"After position {position} the engine chose token {each.tokens[position + 1]}, whose logit is "
                f"{each.behind[row, 0]:.2g} below the best, where rounding moves one by {each.floors[row]:.2g}. "
                "A penalty on repeats, a banned token or sampling would do that too."
            )
            report = replace(report, verdict="fault", first_position=position, tokens=len(each.tokens))
            return replace(report, sequence=number, mismatch="greedy", explanation=sentence)
    return report
