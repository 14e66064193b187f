"""Judges each exercise as a dump of its own, and reports the first that is wrong."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxref.boundary.tokens import as_sequence
from jaxref.diagnosis.dumps.dump import Dump, as_dump
from jaxref.diagnosis.engine.simulator import OnRun
from jaxref.diagnosis.forward.check import ForwardCheck
from jaxref.diagnosis.forward.coverage import MOST_UNJUDGED, shortfall
from jaxref.diagnosis.precisions import Precision
from jaxref.diagnosis.reports.forward import Report
from jaxref.diagnosis.reports.parts import Exercise, verdict_of
from jaxref.diagnosis.servers.apis import ON_LLAMA_CPP
from jaxref.diagnosis.servers.exercises import Evidence
from jaxref.diagnosis.servers.observed import Observed, differ
from jaxref.diagnosis.servers.sampling import Sampling, fitted_sampling
from jaxref.errors import InputError
from jaxref.spec import Spec

MOST_ENTRIES = 256  # of a position that are judged
UNKNOWN_PROMPT = "the tokens of the prompt are not known"
TAKEN = "The log-probabilities were taken after"
ADVICE = (
    "Ask for log-probabilities and token ids, as with return_token_ids, from a server that has no draft model. "
    "A text in ASCII helps too."
)


@dataclass(frozen=True)
class Judged:
    report: Report
    tokens: np.ndarray
    check: ForwardCheck | None  # that can look for a cause. None if the fault is explained already


class Contradiction(NamedTuple):
    """A fault that a reply shows by itself, with no model to hold it against."""

    position: int
    name: str
    sentence: str


def precision_of(evidence: Evidence, declared: Precision | None) -> tuple[Precision, list[str]]:
    if declared == Precision.LLAMA_CPP_BLAS:
        raise InputError("a server decodes without BLAS: use --precision llama.cpp")
    assumed = Precision.LLAMA_CPP if evidence.kind in ON_LLAMA_CPP else Precision.BF16
    return declared or assumed, [f"The server was taken to compute as {assumed}; see --precision."] * (not declared)


def judge_evidence(evidence: Evidence, spec: Spec, check_of: Callable[[Dump], ForwardCheck], on_run: OnRun) -> Judged:
    """The `worst` sequence, with a line for each exercise."""
    everything, lines, lacks, notes = list[Judged](), list[Exercise](), list[str](), list(evidence.notes)
    for name, sequences in evidence.exercises.items():
        dumps = [_dump_of(spec, each) for each in sequences]
        judged = [_judge(dump, spec.vocab, evidence.sampling, check_of, on_run) for dump in dumps]
        judged = list(map(_unless_unsure, judged, sequences))
        found = [(own, _between_copies(each)) for own, each in zip(judged, sequences, strict=True)]
        for greedy in filter(None, [*sequences, evidence.greedy if name == "decoding" else None]):
            choice = _in_greedy_choice(greedy, may_penalise=evidence.sampling.may_penalise)
            found.append((judged[0], choice or _between_copies(greedy)))
        for own, contradiction in found:
            if contradiction:
                position, kind, sentence = contradiction
                report = replace(own.report, verdict="fault", first_position=position)
                judged.append(Judged(replace(report, mismatch=kind, explanation=sentence), own.tokens, None))
        everything += judged
        unjudged = [UNKNOWN_PROMPT for each in judged if UNKNOWN_PROMPT in each.report.unjudged]
        lack = next(filter(None, [*unjudged, *map(_shortfall, sequences)]), None)
        lacks += [f"In {name}, {lack}."] * bool(lack)
        report, missed = worst(judged).report, evidence.cache_missed if name == "prefix" else None
        notes += [missed] if missed else []
        verdict, positions = verdict_of(report.verdict == "fault", lack or missed), sum(len(x.rows) for x in sequences)
        lines.append(Exercise(name, verdict, positions, report.error_over_floor, report.first_position))
    shown = worst(everything)
    on_sampling = [note for each in everything for note in each.report.notes if note.startswith(TAKEN)]
    first = next((line.name for line in lines if line.verdict == "fault"), None)
    report = replace(
        shown.report,
        verdict=verdict_of(first, lacks),
        unjudged=(" ".join([*lacks, ADVICE]),) * bool(lacks),
        judged_positions=sum(line.positions for line in lines),
        exercises=tuple(lines),
        first_exercise=first,
        notes=tuple(dict.fromkeys([*shown.report.notes, *on_sampling, *notes])),
    )
    return replace(shown, report=report)


def _unless_unsure(judged: Judged, sequence: Observed) -> Judged:
    """If the server ran other tokens than the model would, and did not say which, the guess may be what is wrong."""
    if judged.report.verdict != "fault" or sequence.prompt.stated or not sequence.prompt.differs:
        return judged
    report = replace(judged.report, verdict="inconclusive", first_position=None, mismatch=None, explanation=None)
    return Judged(replace(report, unjudged=(UNKNOWN_PROMPT,)), judged.tokens, None)


def worst(judged: Iterable[Judged]) -> Judged:
    """The first with a fault. Without one, an inconclusive one, or else the one with the largest error."""
    kept, idle = None, list[tuple[str, ...]]()
    for each in judged:
        if each.report.verdict == "fault":
            return each
        idle += [each.report.not_exercised] * bool(each.report.judged_positions)
        rank = bool(each.report.unjudged), each.report.error_over_floor or 0
        kept = (rank, each) if kept is None or rank > kept[0] else kept
    assert kept
    by_all = tuple(name for name in kept[1].report.not_exercised if all(name in names for names in idle))
    return replace(kept[1], report=replace(kept[1].report, not_exercised=by_all))


def _shortfall(sequence: Observed) -> str | None:
    """Where other positions have lists, one that has a single entry has lost its own, or had it cut to a certainty."""
    rows = sequence.rows
    entries = np.array([len(rows.get(position, ())) for position in sequence.asked])
    untold = np.array([position in rows and sequence.steps[position].untold for position in sequence.asked])
    # Drafted tokens take a path of their own through the server, so the others cannot stand for them.
    share = 0 if any(step.drafted for step in sequence.steps.values()) else MOST_UNJUDGED
    return shortfall(sequence.asked, (entries > 0) & (entries + untold > (entries.max() > 2)), share)


def _judge(dump: Dump, vocab: int, asked: Sampling, check_of: Callable[[Dump], ForwardCheck], on_run: OnRun) -> Judged:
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
    for position, step in sequence.steps.items() if sequence.greedy else ():
        if step.token is None or not step.top or (step.token not in step.top and step.untold):
            continue
        seen = set(sequence.tokens[: position + 1]) if may_penalise else set()
        rivals = {token: value for token, value in step.top.items() if token not in sequence.excused | seen}
        own = step.top.get(step.token, min(step.top.values()))
        if rivals and rivals[best := max(rivals, key=rivals.__getitem__)] > own and differ(rivals[best], own):
            sentence = (
                f"The server was asked for its likeliest token. At position {position} it chose {step.token}, though "
                f"its own list puts {best} higher, by {rivals[best] - own:.2g} or more. Look at its sampler."
            )
            return Contradiction(position, "greedy", sentence)
    return None
