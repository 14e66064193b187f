"""From any number of dumps to one report."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.diagnosis.dumps.dump import Dump
from jaxref.diagnosis.engine.rescaling import ALLOWED, Measured, allowing_for_rescaling
from jaxref.diagnosis.engine.simulator import OnRun
from jaxref.diagnosis.floors.judgement import Standard
from jaxref.diagnosis.forward.check import ForwardCheck
from jaxref.diagnosis.forward.coverage import shortfall
from jaxref.diagnosis.images.check import TowerCheck
from jaxref.diagnosis.leaning.search import Leaning
from jaxref.diagnosis.leaning.wording import with_leaning
from jaxref.diagnosis.pooling.evidence import Evidence, Fit
from jaxref.diagnosis.pooling.leans import leaning_in_rollouts
from jaxref.diagnosis.pooling.rollouts import PLAIN, Idle, Rollout, is_rollout, measure_choices, measure_rollouts
from jaxref.diagnosis.pooling.sampling import is_cut, sampling_mistake
from jaxref.diagnosis.pooling.verdicts import with_pool
from jaxref.diagnosis.reports.forward import Report
from jaxref.diagnosis.reports.packed_rows import in_its_row, moved
from jaxref.diagnosis.reports.parts import TakenRoute, verdict_of
from jaxref.hooks.modes import Arithmetic
from jaxref.kernels.precision import in_x64
from jaxref.running.executor import Executor

UNSTATED = "If the log-probabilities were taken after a temperature, top-k or top-p, state that."
UNCUT = (
    "The log-probabilities were taken before top-k and top-p, and were judged so. "
    "A trainer that takes its own after them will see a larger gap."
)


class PooledCheck:
    """As `ForwardCheck`, to which it leaves each dump that has more than its chosen tokens' log-probabilities.

    The rest run side by side, and only those that look wrong are also judged alone.
    """

    def __init__(
        self, executor: Executor, dumps: Sequence[Dump], precision: str, arithmetic: Arithmetic, context: int | None
    ) -> None:
        self._dumps, self._engine = dumps, (precision, arithmetic, context)
        self._executor, self._on_run = executor, lambda share: None
        self._found = list[tuple[int, Evidence]]()
        self._shown: tuple[int, Report, ForwardCheck] | None = None  # the worst of those that were judged alone
        self._lacks, self._notes = dict[int, tuple[str, ...]](), list[str]()
        self._idle, self._leanings = list[Idle](), list[Leaning]()
        self.routing_calls: dict[int, tuple[TakenRoute, ...]] = {}  # in each sequence that was judged alone
        with_images = any(dump.images for dump in dumps)
        self._tower = TowerCheck(executor, dumps, precision, arithmetic) if with_images else None
        self.tokens = dumps[0].tokens  # of the row that the report's positions are of
        self._start = 0  # of the report's sequence, in that row

    @property
    def evidence(self) -> list[Evidence]:
        return [each for _, each in self._found]

    @in_x64
    def verdict(self, on_run: OnRun = lambda share: None) -> Report:
        self._on_run = on_run
        report = self._tower.joined(self._by_sequence(), on_run) if self._tower else self._by_sequence()
        dump = self._dumps[report.sequence or 0]
        self.tokens, self._start = (dump.packed.tokens, dump.packed.start) if dump.packed else (dump.tokens, 0)
        return in_its_row(report, dump.packed) if dump.packed else report

    def _by_sequence(self) -> Report:
        dumps = self._dumps
        if len(dumps) == 1 and dumps[0].greedy_from is None and not (dumps[0].sampling and is_rollout(dumps[0])):
            return self._alone(0, dumps[0])
        thin = {number for number, dump in enumerate(dumps) if is_rollout(dump)}
        for number, dump in enumerate(dumps):
            if number not in thin and (dump.logits or dump.layers or dump.sites):
                self._alone(number, dump)
        mistakes = [self._of_rollouts(*group) for group in self._groups(sorted(thin), lambda dump: dump.sampling)]
        greedy = [number for number, dump in enumerate(dumps) if dump.greedy_from is not None]
        for standard, numbers in self._groups(greedy, lambda dump: dump.excused):
            choices = self._measured(measure_choices, standard, numbers, lambda each: each)
            self._found += zip(numbers, choices, strict=True)
        self._found.sort(key=lambda found: found[0])
        return self._together(next(filter(None, mistakes), {}))

    def with_cause(self, report: Report, on_run: OnRun = lambda share: None) -> Report:
        """Only a sequence that is faulty by itself can show its cause."""
        if self._tower and self._tower.has_fault:
            return self._tower.with_cause(report, on_run)
        if self._shown is None or report.mismatch in ("temperature", "truncation", "greedy"):
            return report
        return moved(self._shown[2].with_cause(moved(report, -self._start), on_run), self._start)

    def _check_of(self, dump: Dump) -> ForwardCheck:
        seeing = self._tower.for_text(dump) if self._tower else None
        return ForwardCheck(self._executor, dump, *self._engine, peers=len(self._dumps), seeing=seeing)

    def _alone(self, number: int, dump: Dump, *, pooled: bool = True) -> Report:
        def rank(report: Report) -> tuple[bool, float]:
            return report.verdict == "fault", 0 if report.verdict == "fault" else report.error_over_floor or 0

        report = (check := self._check_of(dump)).verdict(self._on_run)
        self.routing_calls[number] = report.routing_calls
        if (pooled or report.verdict == "fault") and (self._shown is None or rank(report) > rank(self._shown[1])):
            self._shown = number, report, check
        if pooled:
            self._found += [(number, check.evidence)] if check.evidence else []
            self._notes += [note for note in report.notes if note.startswith(ALLOWED)]
            self._idle += [report.not_exercised] * bool(report.stages)
            if report.verdict == "inconclusive":
                self._lacks[number] = report.unjudged or ("Nothing could be judged.",)
        return report

    def _groups(self, numbers: Iterable[int], key: Callable[[Dump], Hashable]) -> Iterator[tuple[Standard, list[int]]]:
        """Of sequences that can share a run. LongRope gives the long ones other factors."""
        groups, short = defaultdict[Hashable, list[int]](list), self._executor.spec.short_context
        for number in numbers:
            dump = self._dumps[number]
            alone = number + 1 if self._tower and self._tower.for_text(dump) else 0  # with its own images
            groups[key(dump), alone, dump.origin, short and dump.origin + len(dump.tokens) > short].append(number)
        for group in groups.values():
            dumps = [self._dumps[number] for number in group]
            longest = max(dumps, key=lambda dump: len(dump.tokens))
            check = self._check_of(replace(longest, padding=max(dump.padding for dump in dumps)))
            check.simulator.on_run = self._on_run
            yield Standard(check.simulator, check.profile), group

    def _measured(
        self,
        measure: Callable[[Standard, list[Dump]], tuple[list[Measured], Idle]],
        standard: Standard,
        numbers: list[int],
        evidence_of: Callable[[Measured], Evidence],
    ) -> list[Measured]:
        (found, idle), allowances = allowing_for_rescaling(
            self._executor,
            standard.profile,
            lambda profile: measure(replace(standard, profile=profile), [self._dumps[each] for each in numbers]),
            lambda measured: Fit.of([*map(evidence_of, measured[0])]).over_floor,
        )
        self._idle.append(idle)
        self._notes += allowances
        return found

    def _of_rollouts(self, standard: Standard, numbers: list[int]) -> dict[str, Any]:
        """What the report should say of a fault that neither the size of their error nor any one of them shows."""
        rollouts = self._measured(measure_rollouts, standard, numbers, lambda each: each.errors(cut=True))
        cut = is_cut(rollouts)
        errors = [each.errors(cut=bool(cut)) for each in rollouts]
        self._found += zip(numbers, errors, strict=True)
        self._notes += [UNCUT] * (cut is False)
        for number, rollout in zip(numbers, rollouts, strict=True):
            self._lacks[number] = (*_unknown_in(rollout), *rollout.dump.unjudged)
        if mistake := sampling_mistake(rollouts, numbers, fit := Fit.of(errors)):
            return mistake
        self._notes += [UNSTATED] * (fit.faulty and rollouts[0].dump.sampling in (None, PLAIN))
        excess = [each.scores(len(self._dumps), cut=bool(cut)).excess for each in rollouts]
        for at in sorted(np.flatnonzero(np.greater(excess, 1)).tolist(), key=lambda at: -excess[at]):
            if self._shown and self._shown[1].verdict == "fault":
                break
            self._alone(numbers[at], rollouts[at].uncut() if cut else rollouts[at].dump, pooled=False)
        if self._shown and self._shown[1].verdict == "fault" and not fit.faulty:
            return {}
        self._leanings.append(leaning := leaning_in_rollouts(standard, rollouts, fit, cut=bool(cut)))
        return {"verdict": "fault"} if leaning.lean and leaning.lean.below_rounding else {}

    def _together(self, mistake: dict[str, Any]) -> Report:
        dumps, several = self._dumps, len(self._dumps) > 1
        if self._shown and not mistake:
            report = replace(self._shown[1], sequence=self._shown[0])
        else:
            report = replace(self._check_of(dumps[mistake.get("sequence", 0)]).opening(), **mistake)
        report = with_leaning(report, self._leanings, self._executor.spec) if self._leanings else report
        lacks = [(number, lack) for number, lack in self._lacks.items() if lack]
        unjudged = [f"Sequence {number}: " * several + each for number, lack in lacks[:1] for each in lack]
        unjudged += [f"{len(lacks) - 1} more of the sequences were judged too little."] * (len(lacks) > 1)
        positions = {(number, at) for number, each in self._found for at in each.positions.tolist()}
        report = replace(
            report,
            verdict=verdict_of(report.verdict == "fault", unjudged),
            unjudged=tuple(unjudged),
            judged_positions=len(positions) or report.judged_positions,
            not_exercised=tuple(
                name for idle in self._idle[:1] for name in idle if all(name in each for each in self._idle)
            ),
            notes=tuple(dict.fromkeys([*report.notes, *self._notes])),
        )
        report = with_pool(report, self.evidence, [number for number, _ in self._found])
        return report if several else replace(report, sequence=None)


def _unknown_in(rollout: Rollout) -> Iterator[str]:
    dump, logits = rollout.dump, rollout.logits
    first = len(dump.tokens) - len(logits.array)
    asked = np.arange(first, len(dump.tokens)) if dump.positions is None else dump.positions
    if lack := shortfall(asked, logits.counts()[asked - first] > 0):
        yield f"In the log-probabilities, {lack}. Give finite ones there, or leave those tokens out with `mask`."
