"""Judges the answer to one request, against the model and against itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxref.boundary.tokens import as_sequence
from jaxref.diagnosis.dumps.dump import Dump, as_dump
from jaxref.diagnosis.engine.simulator import OnRun
from jaxref.diagnosis.forward.check import ForwardCheck
from jaxref.diagnosis.forward.coverage import MOST_UNJUDGED, shortfall
from jaxref.diagnosis.pooling.check import PooledCheck
from jaxref.diagnosis.reports.forward import Report
from jaxref.diagnosis.servers.observed import Observed, differ
from jaxref.diagnosis.servers.sampling import Sampling, fitted_sampling
from jaxref.errors import InputError
from jaxref.spec import Spec

MOST_ENTRIES = 256  # of a position that are judged
UNKNOWN_PROMPT = "the tokens of the prompt are not known"
TAKEN = "The log-probabilities were taken after"

CheckOf = Callable[[Dump], ForwardCheck]


@dataclass(frozen=True)
class Judged:
    report: Report
    tokens: np.ndarray
    check: ForwardCheck | PooledCheck | None  # that can look for a cause. None if the fault is explained already
    requests: tuple[tuple[str, "Judged"], ...] = ()  # to a server, each with the name of its exercise


class Contradiction(NamedTuple):
    """A fault that a reply shows by itself, with no model to hold it against."""

    position: int
    name: str
    sentence: str


def by_lists(sequence: Observed, spec: Spec, asked: Sampling, check_of: CheckOf, on_run: OnRun) -> Judged:
    judged = _judge(_dump_of(spec, sequence), spec.vocab, asked, check_of, on_run)
    if judged.report.verdict == "fault" and sequence.prompt.guessed:  # the guess may be what is wrong
        report = replace(judged.report, verdict="inconclusive", first_position=None, mismatch=None, explanation=None)
        return Judged(replace(report, faults=(), unjudged=(UNKNOWN_PROMPT,)), judged.tokens, None)
    return against_itself(judged, sequence, asked)


def against_itself(judged: Judged, sequence: Observed, asked: Sampling) -> Judged:
    found = _between_copies(sequence) or _in_greedy_choice(sequence, may_penalise=asked.may_penalise)
    if found is None or judged.report.verdict == "fault":
        return judged
    report = replace(judged.report, verdict="fault", first_position=found.position)
    return Judged(replace(report, mismatch=found.name, explanation=found.sentence), judged.tokens, None)


def choices_of(sequence: Observed, spec: Spec, asked: Sampling) -> Dump | None:
    """For a sequence whose greedy tokens must stand in for log-probabilities that it lacks."""
    start, tokens = len(sequence.prompt.ran), sequence.tokens
    if not sequence.greedy or sequence.prompt.guessed or len(tokens) <= start or not lack_in(sequence):
        return None
    excused = sequence.excused | frozenset(tokens if asked.may_penalise else ())
    return Dump(as_sequence(tokens, spec.vocab), None, greedy_from=start, excused=excused)


def lack_in(sequence: Observed, *, by_choices: bool = False) -> str | None:
    """Where other positions have lists, one that has a single entry has lost its own, or had it cut to a certainty."""
    if not sequence.asked:
        return None
    rows, asked = sequence.rows, np.asarray(sequence.asked)
    entries = np.array([len(rows.get(position, ())) for position in sequence.asked])
    untold = np.array([position in rows and sequence.steps[position].untold for position in sequence.asked])
    listed = (entries > 0) & (entries + untold > (entries.max() > 2))
    # Drafted tokens take a path of their own through the server, so the others cannot stand for them.
    share = 0 if any(step.drafted for step in sequence.steps.values()) else MOST_UNJUDGED
    return shortfall(asked, listed | (by_choices & (asked < len(sequence.tokens) - 1)), share)


def _judge(dump: Dump, vocab: int, asked: Sampling, check_of: CheckOf, on_run: OnRun) -> Judged:
    check = check_of(dump)
    report = check.verdict(on_run)
    if report.verdict != "fault" or report.non_finite or not dump.logits:
        return Judged(report, dump.tokens, check)
    given = dump.logits.rows()
    known = np.broadcast_to(True if given.known is None else given.known, given.array.shape)
    if known.sum(axis=1).max() == 1 and not given.array[known].any():
        raise InputError(f"{TAKEN.lower()} a greedy choice, which leaves nothing to judge: ask with temperature 1")
    if (found := fitted_sampling(given.array, check.exact_logits(), known)) is None:
        return Judged(report, dump.tokens, check)
    expected = asked.accounts_for(found)
    found = replace(found, temperature=asked.temperature) if expected and found.temperature != 1 else found
    # What a sampler saw after a bias or a grammar need not be the model's likeliest tokens.
    excused = frozenset(range(vocab)) if asked.steered else dump.excused
    second = check_of(replace(found.undone(dump), excused=excused))
    undone = second.verdict(on_run)
    if expected:
        note = f"{TAKEN} {found}, as the request asked. That was undone."
        return Judged(replace(undone, notes=(*undone.notes, note)), dump.tokens, second)
    if undone.verdict == "fault":
        return Judged(report, dump.tokens, check)
    otherwise = ", or else the engine scales its logits wrongly" * (found.temperature != 1)
    sentence = f"{TAKEN} {found}{otherwise}. With that undone, rounding explains the rest."
    return Judged(replace(report, mismatch=found.name, explanation=sentence), dump.tokens, None)


def _dump_of(spec: Spec, sequence: Observed) -> Dump:
    if not (rows := sequence.rows):
        return Dump(as_sequence(sequence.tokens, spec.vocab), None)
    shape = len(rows), min(max(map(len, rows.values())), MOST_ENTRIES)
    ids, values = np.zeros(shape, np.int64), np.full(shape, -np.inf, np.float32)
    for row, top in enumerate(rows.values()):
        kept = sorted(top, key=top.__getitem__, reverse=True)[:MOST_ENTRIES]
        with np.errstate(over="ignore"):
            ids[row, : len(kept)], values[row, : len(kept)] = kept, [top[each] for each in kept]
    dump = as_dump(spec, sequence.tokens[: max(rows) + 1], values, top_ids=ids, positions=list(rows))
    # A lone entry is the sampled token's, and says nothing of the others. After a prefix, the text goes on otherwise.
    untold = {at: sequence.steps[at].untold if len(top) > 1 else spec.vocab for at, top in rows.items()}
    return replace(dump, excused=sequence.excused, untold=untold)


def _between_copies(sequence: Observed) -> Contradiction | None:
    for position, step in sequence.steps.items():
        if step.contradiction:
            sentence = f"The reply contradicts itself: at position {position}, {step.contradiction}."
            return Contradiction(position, "contradiction", sentence)
    return None


def _in_greedy_choice(sequence: Observed, *, may_penalise: bool) -> Contradiction | None:
    """The first generated token that the server's own list puts below another, which it was free to choose."""
    barred, read = set(sequence.excused), 0
    for position, step in sequence.steps.items() if sequence.greedy else ():
        if step.token is None or not step.top or (step.token not in step.top and step.untold):
            continue
        if may_penalise:
            barred.update(sequence.tokens[read : (read := position + 1)])
        rivals = {token: value for token, value in step.top.items() if token not in barred}
        own = step.top.get(step.token, min(step.top.values()))
        if rivals and rivals[best := max(rivals, key=rivals.__getitem__)] > own and differ(rivals[best], own):
            sentence = (
                f"The server was asked for its likeliest token. At position {position} it chose {step.token}, though "
                f"its own list puts {best} higher, by {rivals[best] - own:.2g} or more. Look at its sampler."
            )
            return Contradiction(position, "greedy", sentence)
    return None
