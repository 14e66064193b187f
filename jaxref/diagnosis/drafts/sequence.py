"""From the drafter's part of one dump to a report."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxref.diagnosis.drafts.feeding import DraftSimulator, Target
from jaxref.diagnosis.drafts.readings import Reading, conventions, mistakes
from jaxref.diagnosis.drafts.vocabulary import WrongTokens, of_own_tokens, wrong_clusters
from jaxref.diagnosis.dumps.drafts import LOGITS
from jaxref.diagnosis.dumps.dump import Dump, as_dump
from jaxref.diagnosis.engine.simulator import OnRun, Simulator, Stage, Trial
from jaxref.diagnosis.floors.judgement import thinned
from jaxref.diagnosis.forward.check import ForwardCheck
from jaxref.diagnosis.forward.stages import relative_distances, stretches_of
from jaxref.diagnosis.reports.forward import Report
from jaxref.diagnosis.reports.packed_rows import moved
from jaxref.diagnosis.reports.parts import TakenRoute
from jaxref.drafter import steps_of
from jaxref.errors import InputError
from jaxref.hooks.modes import Arithmetic
from jaxref.running.drafting import DraftExecutor
from jaxref.running.executor import Executor

NEARER = 0.9  # of an earlier convention's distance from the dump, for a later one to be preferred
MUCH_NEARER = 0.5  # and of the sound one's, for a mistake to be judged
TYPICAL = 1.5  # times the floor: an error below this at the median position may be of a few routes alone
UNSEEN_ROUTES = (
    "A few rows of the draft differ, as they would if rounding had changed the target's routes. "
    "Give the target's layers too."
)


class DraftCheck:
    """Positions in its reports are the draft's rows, and names are as in the drafter alone."""

    def __init__(
        self, target: Executor, dump: Dump, precision: str, arithmetic: Arithmetic, context: int | None, peers: int
    ) -> None:
        self._target, self._dump, self._engine, self._peers = target, dump, (precision, arithmetic), peers
        self._context, (drafter,) = context or len(dump.tokens), steps_of(target.spec, 1)
        self._executor = functools.cache(functools.partial(DraftExecutor, target))
        self._sites = {name: each for name, each in dump.drafts.items() if name != LOGITS}
        self._logits, self._wrong_tokens = None, None
        if LOGITS in dump.drafts:
            self._logits, self._wrong_tokens = of_own_tokens(drafter.ends, dump.drafts[LOGITS])
        readings = conventions(drafter, len(dump.tokens) - 1, shows_positions=bool(self._sites))
        self._dumps = {readings[0]: self._dump_for(readings[0])}  # so that a bad one is refused before any run
        for reading in readings[1:]:
            try:
                self._dumps[reading] = self._dump_for(reading)
            except InputError:  # its keys are one too few for an extra row
                continue
        self._calls: Sequence[TakenRoute] = ()
        self._fed = functools.cache(lambda names: Target(Simulator(target, self._context), dump, names, self._calls))

    def _dump_for(self, reading: Reading) -> Dump:
        spec, whole = reading.drafter.alone(self._target.spec), self._dump.tokens
        tokens = np.concatenate([whole[: reading.extra_rows], whole[reading.ahead :][: len(whole) - 1]])
        own = as_dump(spec, tokens % spec.vocab, self._logits, sites=self._sites or None)
        if reading.drafter.ends.clusters:  # which tokens it lacks is judged apart
            own = replace(own, excused=frozenset(range(spec.vocab)), notes=())
        return replace(own, tokens=tokens, padding=self._dump.padding)

    def _check_of(self, reading: Reading, dump: Dump) -> ForwardCheck:
        executor = self._executor(reading.drafter)
        check = ForwardCheck(executor, dump, *self._engine, self._context, self._peers)
        check.simulator = DraftSimulator(executor, self._context, self._fed(reading.drafter.sites_read), reading)
        return check

    def _distance(self, reading: Reading, dump: Dump) -> float:
        """A geometric mean over arrays and rows, which a few other routes do not sway."""
        simulator, distances = self._check_of(reading, dump).simulator, []
        for stretch in stretches_of(simulator, dump):
            run = simulator.start(stretch[-1], Trial())
            for stage in map(thinned, stretch):
                distances.append(relative_distances(stage.output, np.asarray(simulator.read(run, stage))))
        return float(np.exp(np.log(np.concatenate([[1.0], *distances]).clip(1e-12, 1e12)).mean()))

    def verdict(self, calls: Sequence[TakenRoute], on_run: OnRun) -> Report:
        """`calls` are the routes that the target was found to have taken."""
        self._calls, self._nearest = calls, np.inf
        for reading, dump in self._dumps.items():
            if (distance := self._distance(reading, dump)) < NEARER * self._nearest:
                self.reading, self._nearest = reading, distance
        self._check = self._check_of(self.reading, self._dumps[self.reading])
        report = self._check.verdict(on_run)
        if report.verdict != "fault" and not self._wrong_tokens:
            self._wrong_tokens = self._wrong_clusters()
        if self._wrong_tokens and self._logits is not None:
            row, sentence = self._wrong_tokens
            first = len(self._dump.tokens) - 1 - len(self._logits) + row
            found = replace(self._check.opening(), tokens=len(self._dump.tokens) - 1, first_position=first)
            return replace(found, verdict="fault", cause="draft_vocabulary", explanation=sentence)
        if report.verdict == "fault" and self._may_be_of_routes(report):
            return replace(self._check.opening(), verdict="inconclusive", unjudged=(UNSEEN_ROUTES,))
        return replace(moved(report, -self.reading.extra_rows), tokens=len(self._dump.tokens) - 1)

    def _may_be_of_routes(self, report: Report) -> bool:
        unseen = self._fed(self.reading.drafter.sites_read).has_routers and not (self._dump.layers or self._dump.logits)
        return unseen and report.error_over_floor is not None and report.error_over_floor < TYPICAL

    def _wrong_clusters(self) -> WrongTokens | None:
        """An engine may also compute every logit, as llama.cpp does."""
        dump, check, drafter = self._dumps[self.reading], self._check, self.reading.drafter
        if not (drafter.ends.clusters and dump.logits and dump.logits.gaps):
            return None
        stage = Stage(dump.tokens, range(len(drafter.blocks)), "logits", dump.logits)
        proposed = dump.logits.array != -np.inf
        return wrong_clusters(self._executor(drafter), check.simulator, check.profile, stage, proposed)

    def with_cause(self, report: Report, on_run: OnRun) -> Report:
        """A mistake in what it is fed comes first, since no fault planted in the drafter itself could explain that."""
        if report.cause or report.non_finite:
            return report
        for mistake in mistakes(self.reading, self._target.spec):
            is_near = self._distance(mistake, dump := self._dump_for(mistake)) < MUCH_NEARER * self._nearest
            if is_near and self._check_of(mistake, dump).verdict(on_run).verdict == "rounding":
                sentence = f"The dump fits if {mistake.words}."
                return replace(report, cause=mistake.name, explanation=sentence, mismatch=None)
        extra = self.reading.extra_rows
        return moved(self._check.with_cause(moved(report, extra), on_run), -extra)
