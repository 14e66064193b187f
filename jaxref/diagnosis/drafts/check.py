"""From dumps that may hold drafts to one report. A drafter is judged once its target has been found sound."""

import re
from collections.abc import Sequence
from dataclasses import replace

from jaxref.diagnosis.drafts.sequence import DraftCheck
from jaxref.diagnosis.dumps.dump import Dump
from jaxref.diagnosis.engine.simulator import OnRun
from jaxref.diagnosis.pooling.check import PooledCheck
from jaxref.diagnosis.reports.forward import Report
from jaxref.diagnosis.reports.parts import times_the_floor, verdict_of
from jaxref.drafter import DRAFTER
from jaxref.hooks.modes import Arithmetic
from jaxref.kernels.precision import in_x64
from jaxref.running.executor import Executor

SITE = re.compile(r"(?<![\w.])(\d+|\*|head)\.[a-z]{2}")
NOT_JUDGED = "The drafter was not judged, since what it reads from the target is wrong already."
TARGET_SOUND = "The target itself is within rounding. Positions count the draft's rows."
TARGET_UNSEEN = "The dump has nothing of the target's, so a fault there would show as one in the drafter."


class CheckWithDrafts(PooledCheck):
    def __init__(
        self, executor: Executor, dumps: Sequence[Dump], precision: str, arithmetic: Arithmetic, context: int | None
    ) -> None:
        super().__init__(executor, dumps, precision, arithmetic, context)
        engine = precision, arithmetic, context, len(dumps)
        self._drafts = {at: DraftCheck(executor, dump, *engine) for at, dump in enumerate(dumps) if dump.drafts}
        self._faulty_draft: tuple[DraftCheck, Report] | None = None

    @in_x64
    def verdict(self, on_run: OnRun = lambda share: None) -> Report:
        dumps = self._dumps
        has_target = any(each.logits or each.layers or each.sites or each.greedy_from for each in dumps)
        if has_target or not self._drafts:
            target = super().verdict(on_run)
        else:
            target = replace(self._check_of(dumps[0]).opening(), notes=(*dumps[0].notes, TARGET_UNSEEN))
        if not self._drafts or target.verdict == "fault":
            return replace(target, notes=(*target.notes, *[NOT_JUDGED] * bool(self._drafts)))
        reports = {}
        for number, check in self._drafts.items():
            reports[number] = report = check.verdict(self.routing_calls.get(number, ()), on_run)
            if report.verdict == "fault":
                self._faulty_draft, self.tokens = (check, report), dumps[number].tokens
                notes = *target.notes, *[TARGET_SOUND] * (has_target and target.verdict == "rounding"), *report.notes
                named = replace(_named(report), draft_convention=check.reading.name, notes=tuple(dict.fromkeys(notes)))
                return replace(named, sequence=number if len(dumps) > 1 else None)
        return self._passed(target, reports, has_target)

    def _passed(self, target: Report, reports: dict[int, Report], has_target: bool) -> Report:
        number = max(reports, key=lambda each: reports[each].error_over_floor or 0)
        worst, reading = _named(reports[number]), self._drafts[number].reading
        lacks = [f"Of the drafter: {lack}" for each in reports.values() for lack in each.unjudged]
        lacks += ["Nothing of the drafter's could be judged."] * any(
            each.judged_positions == 0 for each in reports.values()
        )
        notes = [*target.notes, *(f"Of the drafter: {note}" for note in worst.notes if note not in target.notes)]
        if worst.error_over_floor is not None:
            size = f"{times_the_floor(worst.error_over_floor)} at the median row"
            notes.append(f"The drafter's error is {size}, given that {reading.words}.")
        idle = (name for name in worst.not_exercised if all(name in each.not_exercised for each in reports.values()))
        unjudged = tuple(dict.fromkeys([*target.unjudged, *lacks]))
        return replace(
            target if has_target else replace(worst, first_site=None),
            verdict=verdict_of(False, unjudged or target.verdict == "inconclusive"),
            unjudged=unjudged,
            notes=tuple(notes),
            not_exercised=(*target.not_exercised, *(f"{DRAFTER}.{name}" for name in idle)),
            stages=(*target.stages, *worst.stages),
            draft_convention=reading.name,
        )

    @in_x64
    def with_cause(self, report: Report, on_run: OnRun = lambda share: None) -> Report:
        if self._faulty_draft is None:
            return super().with_cause(report, on_run)
        check, own = self._faulty_draft
        found = _named(check.with_cause(own, on_run))
        explained = {name: getattr(found, name) for name in ("cause", "explanation", "mismatch", "faults")}
        return replace(report, **explained)


def _in_words(text: str | None) -> str | None:
    """A sentence about the drafter alone, whose layers and sites would be taken for the target's."""
    text = text and SITE.sub(rf"{DRAFTER}.\g<0>", text).replace("as `layers`", "among the `sites`")
    return text and f"In the drafter: {text}"


def _named(report: Report) -> Report:
    """By the names of the drafter's sites in the whole model."""
    site, bad = f"{DRAFTER}.{report.first_site or 'logits'}", report.non_finite
    faults = (
        replace(each, site=f"{DRAFTER}.{each.site}", explanation=_in_words(each.explanation)) for each in report.faults
    )
    return replace(
        report,
        first_site=site,
        likely_site=report.likely_site and f"{DRAFTER}.{report.likely_site}",
        likely_fault=_in_words(report.likely_fault),
        first_layer=None,
        suspect=None,
        routing_calls=(),
        non_finite=bad and replace(bad, array=site, layer=None),
        explanation=_in_words(report.explanation),
        faults=tuple(faults),
        stages=tuple(replace(each, name=f"{DRAFTER} {each.name}") for each in report.stages),
    )
