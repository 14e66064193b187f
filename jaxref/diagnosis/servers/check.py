"""Judges a server's answers one by one and all together, and blames an exercise only if it differs from the others."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from jaxref.diagnosis.dumps.dump import Dump
from jaxref.diagnosis.engine.simulator import OnRun
from jaxref.diagnosis.forward.check import ForwardCheck
from jaxref.diagnosis.pooling.check import PooledCheck
from jaxref.diagnosis.pooling.evidence import Choices, Evidence, stands_out
from jaxref.diagnosis.pooling.verdicts import with_pool
from jaxref.diagnosis.precisions import Precision
from jaxref.diagnosis.reports.forward import StageScores
from jaxref.diagnosis.reports.parts import Exercise, verdict_of
from jaxref.diagnosis.servers.apis import ON_LLAMA_CPP
from jaxref.diagnosis.servers.exercises import Answers
from jaxref.diagnosis.servers.observed import Observed
from jaxref.diagnosis.servers.sequences import (
    TAKEN,
    UNKNOWN_PROMPT,
    Judged,
    against_itself,
    by_lists,
    choices_of,
    lack_in,
)
from jaxref.errors import InputError
from jaxref.hooks.modes import Arithmetic
from jaxref.running.executor import Executor

KINDS = ("errors", "choices")  # of evidence
APART = 2  # times as large as any of the others' is a worst position that differs from them
ADVICE = (
    "Ask for log-probabilities and token ids, as with return_token_ids, or else with a temperature of 0, and save the "
    "request too. A text in ASCII that ends in the middle of a sentence helps."
)
IN_ALL = (
    "No exercise errs clearly more than the others, so look at what they share: the weights and the model's layers."
)


@dataclass
class _Answer:
    """To one request of an `exercise`."""

    exercise: str
    sequence: Observed
    judged: Judged
    choices: Choices | None = None

    @property
    def errors(self) -> Evidence | None:
        return self.judged.check.evidence if isinstance(self.judged.check, ForwardCheck) else None

    @property
    def positions(self) -> int:
        return len({*self.sequence.rows, *(self.choices.positions.tolist() if self.choices else ())})

    @property
    def lack(self) -> str | None:
        if UNKNOWN_PROMPT in self.judged.report.unjudged:
            return UNKNOWN_PROMPT
        return lack_in(self.sequence, by_choices=bool(self.choices))


def judge_server(
    answers: Answers,
    executor: Executor,
    declared: Precision | None,
    arithmetic: Arithmetic,
    context: int | None,
    on_run: OnRun,
) -> Judged:
    """The report is on the request that is to blame, or else on the `worst`, with a line for each exercise."""
    if declared == Precision.LLAMA_CPP_BLAS:
        raise InputError("a server decodes without BLAS: use --precision llama.cpp")
    precision = declared or (Precision.LLAMA_CPP if answers.kind in ON_LLAMA_CPP else Precision.BF16)
    # Even where a prompt went through BLAS, its last position and all that are decoded did not.
    engine = Precision.LLAMA_CPP_NO_BLAS if precision == Precision.LLAMA_CPP else precision, arithmetic, context
    spec, asked = executor.spec, answers.sampling

    def check_of(dump: Dump) -> ForwardCheck:
        return ForwardCheck(executor, dump, *engine)

    everything = [
        _Answer(name, each, by_lists(each, spec, asked, check_of, on_run))
        for name, sequences in answers.exercises.items()
        for each in sequences
    ]
    if answers.greedy:
        first = next(each for each in everything if each.exercise == "decoding")
        first.judged = against_itself(first.judged, answers.greedy, asked)
    if greedy := [(each, dump) for each in everything if (dump := choices_of(each.sequence, spec, asked))]:
        idle = (check := PooledCheck(executor, [dump for _, dump in greedy], *engine)).verdict(on_run).not_exercised
        for (each, _), choices in zip(greedy, check.evidence, strict=True):
            assert isinstance(choices, Choices)
            each.choices, each.judged = choices, _with_choices(each.judged, choices, idle)
    judged = _together(everything, answers.cache_missed)
    assumed = [f"The server was taken to compute as {precision}; see --precision."] * (not declared)
    notes = *judged.report.notes, *answers.notes, *filter(None, [answers.cache_missed]), *assumed
    return replace(judged, report=replace(judged.report, precision=str(precision), notes=notes))


def _with_choices(judged: Judged, choices: Choices, not_exercised: tuple[str, ...]) -> Judged:
    """The page shows how far each chosen token is behind the best."""
    scores = [float(f"{each:.2g}") for each in choices.behind[:, 0].clip(0) / choices.floors]
    row = StageScores("choices", int(choices.positions[0]), max(scores), False, tuple(scores))
    report = replace(judged.report, stages=(*judged.report.stages, row), tokens=len(choices.tokens))
    report = replace(report, not_exercised=not_exercised, judged_positions=len(scores))
    verdict = "rounding" if report.verdict == "inconclusive" else report.verdict
    return replace(judged, report=replace(report, verdict=verdict, unjudged=()), tokens=choices.tokens)


def _together(everything: list[_Answer], cache_missed: str | None) -> Judged:
    exercises = {each.exercise: [own for own in everything if own.exercise == each.exercise] for each in everything}
    alone = {name: _pooled(own) for name, own in exercises.items()}
    wrong = [name for name, each in alone.items() if each.report.verdict == "fault"]
    shown = _pooled(everything)
    faulty, blamed = bool(wrong) or shown.report.verdict == "fault", None
    for name in wrong or [*exercises] * faulty:
        others = [each for each in everything if each.exercise not in (name, *wrong)]
        # Every request has a prefill, so that a fault in it spoils the others too.
        if (name in wrong and (name == "prefill" or len(exercises) == 1)) or _differs(exercises[name], others):
            blamed = name
            break
    lacks = {name: next(filter(None, (each.lack for each in own)), None) for name, own in exercises.items()}
    lines = [
        Exercise(
            name,
            verdict_of(name in (blamed, *wrong), lacks[name] or (name == "prefix" and cache_missed)),
            sum(each.positions for each in exercises[name]),
            each.report.error_over_floor,
            each.report.first_position,
        )
        for name, each in alone.items()
    ]
    pool, sentences = shown.report.pool, [f"In {name}, {lack}." for name, lack in lacks.items() if lack]
    unjudged = (" ".join([*sentences, ADVICE]),) if sentences else shown.report.unjudged
    shown = (
        alone[blamed] if blamed in wrong else alone[wrong[0]] if shown.report.verdict != "fault" and wrong else shown
    )
    on_sampling = [note for each in everything for note in each.judged.report.notes if note.startswith(TAKEN)]
    report = replace(
        shown.report,
        verdict=verdict_of(faulty, unjudged),
        unjudged=unjudged,
        judged_positions=sum(line.positions for line in lines),
        exercises=tuple(lines),
        first_exercise=blamed,
        pool=pool and replace(pool, worst=()),
        notes=tuple(dict.fromkeys([*shown.report.notes, *on_sampling, *[IN_ALL] * (faulty and not blamed)])),
    )
    return replace(shown, report=report, requests=tuple((each.exercise, each.judged) for each in everything))


def _pooled(answers: Sequence[_Answer]) -> Judged:
    """The `worst` of them, with the verdict on all their positions together."""
    judged = worst(each.judged for each in answers)
    report = replace(judged.report, verdict=verdict_of(judged.report.verdict == "fault", False), unjudged=())
    # Choices come first, so that the report says how much less they show.
    report = with_pool(with_pool(report, [each.choices for each in answers]), [each.errors for each in answers])
    if report.sequence is not None:  # one choice is wrong by itself
        judged = answers[report.sequence].judged
        report = replace(report, stages=judged.report.stages, sequence=None)
    return replace(judged, report=report)


def _differs(answers: Sequence[_Answer], others: Sequence[_Answer]) -> bool:
    faulty = [each.judged.report for each in answers if each.judged.report.verdict == "fault"]
    usual = max((each.judged.report.worst_position_over_floor or 0 for each in others), default=float("inf"))
    if any(
        each.mismatch or each.non_finite or (each.worst_position_over_floor or 0) > APART * usual for each in faulty
    ):
        return True
    kinds = [[[*filter(None, (getattr(each, kind) for each in side))] for side in (answers, others)] for kind in KINDS]
    return any(own and rest and stands_out(own, rest) for own, rest in kinds)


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
