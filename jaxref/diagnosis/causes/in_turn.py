"""Explains the first faulty stage and stretch of positions, and then goes on to what is left."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from jaxref.diagnosis.causes.fitting import Attempt
from jaxref.diagnosis.causes.hypotheses import Cause
from jaxref.diagnosis.causes.screen import faults_of, own_places, scores_with, with_planted
from jaxref.diagnosis.causes.search import HELPS, UNMISTAKABLE, Explanation, Search
from jaxref.diagnosis.floors.judgement import Judgement
from jaxref.diagnosis.floors.scores import RUN

MOST_FAILURES = 2  # in a row. A search that fails has tried everything, which takes the longest
STEP = 2.0  # times, by which the errors of two stretches differ. It is fitted


def find_causes(faulty: Sequence[Judgement]) -> Iterator[tuple[Judgement, Cause]]:
    """A stage comes once for each of its faults, with the positions that have it."""
    pending, known, failures = list(faulty), list[Explanation](), 0
    while failures < MOST_FAILURES and (first := next((each for each in pending if each.faulty), None)):
        elsewhere = [each.attempt for each in known if each.attempt and first.stage.site not in _sites(each)]
        shared, found, end = _next(first, [each for each in pending if each is not first], elsewhere)
        failures = 0 if found.cause.name else failures + 1
        known.append(found)
        yield from ((first, _in_part(each)) for each in shared)
        yield from ((each, found.cause) for each in found.stages)
        later = [
            _after(each, end, [*shared, found.attempt]) for each in pending if end and each.stage.site in _sites(found)
        ]
        pending = [each for each in later if each.faulty] + [
            each for each in pending if each.stage.site not in _sites(found)
        ]


def _sites(found: Explanation) -> set[str | None]:
    return {each.stage.site for each in found.stages}


def _in_part(attempt: Attempt) -> Cause:
    return Cause(attempt.hypothesis.cause, f"Part of the error fits if {attempt.hypothesis.words}.")


def _next(
    first: Judgement, others: Sequence[Judgement], known: Sequence[Attempt]
) -> tuple[Sequence[Attempt], Explanation, int | None]:
    """The `known` faults that a stage shares, and what explains the rest. A small one can hide under a large one."""
    if known and (refitted := Search([first, *others]).again(known)):
        return (), refitted, None
    plain = [each for each in known if _leaves(first, each) < HELPS]
    possible = [each for each in known if _leaves(first, each) < 1 / HELPS]
    for shared in [plain] + [possible] * (len(possible) > len(plain)):
        if not (rest := functools.reduce(_planted, shared, first)).faulty:
            return shared[:-1], Explanation(_in_part(shared[-1]), [first]), None
        found, end = _afresh([rest, *others])
        if found.cause.name:
            return shared, found, end
    return (), replace(found, stages=[first]), None


def _afresh(pending: Sequence[Judgement]) -> tuple[Explanation, int | None]:
    """With the position before which it holds, if the fault ends or another begins."""
    if found := (whole := Search(pending)).afresh():
        return found, None
    screen, best = whole.screen, min(whole.attempts, key=lambda attempt: attempt.rank, default=None)
    left = best and scores_with(screen.faulty, screen.faults(best.hypothesis, best.scope))
    for end in dict.fromkeys(_step(screen.faulty, each.positions) for each in (screen.faulty.scores, left) if each):
        if end and _within(screen.faulty, 0, end).scores.excess > UNMISTAKABLE:
            starts = [each for each in (_within(each, 0, end) for each in pending) if each.faulty]
            if found := Search(starts, f", before position {end}").afresh():
                return found, end
    return Explanation(whole.failure(), [screen.faulty]), None


def _step(faulty: Judgement, scores: np.ndarray) -> int | None:
    """The position at which the size of the error changes most plainly, a run or more after its onset."""
    rows = faulty.scores.judged[faulty.scores.judged >= faulty.scores.onset]
    sizes, counts = np.log(scores[rows].clip(1)), np.arange(RUN, len(rows))
    gaps = np.abs(np.cumsum(sizes - sizes.mean())[counts - 1]) * len(rows) / (counts * (len(rows) - counts))
    if not len(gaps) or gaps[best := np.argmax(gaps**2 * counts * (len(rows) - counts))] < np.log(STEP):
        return None
    return faulty.stage.first_position + int(rows[counts[best]])


def _within(faulty: Judgement, first: int, end: float) -> Judgement:
    """As if the dump had only these positions."""
    output, positions = faulty.stage.output, faulty.stage.first_position + np.indices(faulty.floor.shape)[0]
    known = (positions >= first) & (positions < end) & (True if output.known is None else output.known)
    faulty = replace(faulty, stage=replace(faulty.stage, output=replace(output, known=known)))
    return replace(faulty, scores=faulty.scores_of(faulty.exact))


def _after(faulty: Judgement, end: int, attempts: Sequence[Attempt | None]) -> Judgement:
    """The later positions, with the faults planted unless they plainly end there."""
    later = _within(faulty, end, np.inf)
    lasting = [each for each in attempts if later.faulty and each and _leaves(later, each) < 1 / HELPS]
    return functools.reduce(_planted, lasting, faulty if len(lasting) == len(attempts) else later)


def _planted(faulty: Judgement, attempt: Attempt) -> Judgement:
    return with_planted(faulty, faults_of(faulty, attempt.hypothesis, own_places(faulty.stage)))


def _leaves(faulty: Judgement, attempt: Attempt) -> float:
    """The share of the misfit, which is infinite where the stage cannot have that fault."""
    if not (faults := faults_of(faulty, attempt.hypothesis, own_places(faulty.stage))):
        return np.inf
    return float(
        np.log1p(scores_with(faulty, faults).positions ** 2).sum() / np.log1p(faulty.scores.positions**2).sum()
    )
