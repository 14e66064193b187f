"""The start of one faulty stage, on which hypotheses are tried."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.diagnosis.causes.hypotheses import Hypothesis, Part, Places
from jaxref.diagnosis.dumps.sites import stream_after
from jaxref.diagnosis.engine.faults import Faults
from jaxref.diagnosis.engine.simulator import Outcome, Stage, Trial
from jaxref.diagnosis.floors.judgement import Judgement, routes_of
from jaxref.diagnosis.floors.routes import judge
from jaxref.diagnosis.floors.scores import RUN, Scores
from jaxref.hooks.sites import Holds, Site
from jaxref.kernels.tiles import bucket
from jaxref.spec import MainPlace

# A run's work is its weights times its tokens.
CHEAP = 1e8  # up to this the whole stage is screened, since a shorter one would have to be compiled
DEAR = 1e9
POSITIONS, FEWEST_POSITIONS = 48, 12  # after the fault begins: in most stages, and in dear ones
QUIET = 1.2  # the median score before a fault that begins late. This and the next are fitted
SUDDEN = 8.0  # times the worst score before the onset
GROSS = 0.01  # of the output's size. A lost row, or a wrong layout, changes it by more than this
AT_FLOOR = 0.85  # of the limits: a hypothesis that only just passes has not explained the fault
REMAINING = 0.7  # the share of the mean square error that it may leave
EARLIEST = 6  # positions by which a weak fault may begin before it shows


def own_places(stage: Stage) -> Places:
    """Where a stage's fault can lie. A block whose output is replaced by the engine's is judged in another stage."""
    fed = [layer for layer in stage.layers if layer != stage.layer and stream_after(layer) in stage.substitutes]
    return tuple(place for place in stage.places if place is None or place > max(fed, default=-1))


def at_floor(after: Scores, before: Scores) -> bool:
    return bool(after.excess < AT_FLOOR and np.mean(after.positions**2) < REMAINING * np.mean(before.positions**2))


def can_show_rounding(faulty: Judgement) -> bool:
    """One value at each position is too little to tell a rounding from another small fault."""
    return bool(np.median(faulty.scores.terms[faulty.scores.judged]) > 1)


def parts_of(faulty: Judgement, scope: Sequence[MainPlace]) -> list[Part]:
    simulator, planted = faulty.standard.simulator, faulty.standard.trial.faults
    return [Part.of(simulator.spec, place, planted.get(place, simulator.sound[place])) for place in scope]


def faults_of(faulty: Judgement, hypothesis: Hypothesis, scope: Sequence[MainPlace]) -> dict[MainPlace, Faults]:
    return {part.place: faults for part in parts_of(faulty, scope) if (faults := hypothesis.change(part))}


def scores_with(faulty: Judgement, faults: Mapping[MainPlace, Faults]) -> Scores:
    return faulty.scores_of(faulty.run(faults={**faulty.standard.trial.faults, **faults}, routes={}))


def with_planted(faulty: Judgement, faults: Mapping[MainPlace, Faults]) -> Judgement:
    return judge(faulty.standard.afresh(trial=Trial({**faulty.standard.trial.faults, **faults})), faulty.stage)


class Screen:
    """A *residual* is the error over the floor that is left, as [positions, channels]."""

    def __init__(self, faulty: Judgement) -> None:
        self.faulty, self.profile, stage, scores = faulty, faulty.standard.profile, faulty.stage, faulty.scores
        self.simulator = simulator = faulty.standard.simulator
        self.planted = dict(faulty.standard.trial.faults)  # those that were found before
        before = scores.positions[scores.judged[scores.judged < scores.onset]]
        after = scores.positions[scores.judged[scores.judged >= scores.onset][:RUN]].max()
        self.onset = stage.first_position + scores.onset
        self.late = bool(len(before) >= RUN and np.median(before) < min(after / 2, QUIET))
        self.sudden = bool(len(before) and after > SUDDEN * max(before.max(), 1))
        self.begin = self.onset if self.late else stage.first_position + int(scores.judged[0])

        weights = sum(each.size for place in stage.places for each in simulator.spec.weights_of(place).values())
        self.dear = weights * bucket(self.begin + POSITIONS) > DEAR
        if weights * len(stage.tokens) > CHEAP:
            stage = stage.until(bucket(self.begin + (FEWEST_POSITIONS if self.dear else POSITIONS)))
        self.scope = own_places(stage)
        self.stage, self.exact = stage, simulator.run(stage, Trial(self.planted))
        self.routes = routes_of(self.exact.routings)
        floor, counts = np.asarray(faulty.floor[: len(self.exact.values)]), stage.output.counts()
        self.judgement = replace(faulty, stage=stage, exact=self.exact, floor=floor)
        self.counts, self.positions = counts.clip(1), stage.first_position + np.arange(len(floor))
        self.shown = (self.positions >= self.begin) & (counts > 0)  # the rows in which the fault can be seen

        self.error = self.residual_of(self.exact)
        # The sound positions before a late fault count only if a hypothesis spoils them.
        self._earlier = np.log1p(self.squares(self.error)[self.positions < self.begin]).sum()
        self.unexplained = self.misfit(self.error)
        sizes = np.sqrt(self.squares(self.error * floor))
        self.gross = bool((sizes > GROSS * np.asarray(self.exact.values).std(axis=1)).any())

    @property
    def starts(self) -> list[int]:
        """The positions at which the fault may begin, the likeliest first."""
        shifts = (0, -1) if self.sudden else (0, *range(-1, -EARLIEST - 1, -1), 1)
        return [self.onset + shift for shift in shifts if self.onset + shift >= 0]

    def parts(self, scope: Sequence[MainPlace]) -> list[Part]:
        return parts_of(self.faulty, scope)

    def sites(self, scope: Sequence[MainPlace], *holds: Holds) -> list[Site]:
        return [site for part in self.parts(scope) for site in part.sites if site.holds in holds]

    def faults(self, hypothesis: Hypothesis, scope: Sequence[MainPlace]) -> dict[MainPlace, Faults]:
        return faults_of(self.faulty, hypothesis, scope)

    def residual(self, faults: Mapping[MainPlace, Faults]) -> np.ndarray:
        return self.residual_of(self.simulator.run(self.stage, Trial({**self.planted, **faults})))

    def response(self, faults: Mapping[MainPlace, Faults]) -> np.ndarray:
        """What the faults do to the output. Routes are held, since a change of one would drown a small response."""
        return self.response_to(faults) if faults else np.zeros_like(self.error)

    def response_to(self, faults: Mapping[MainPlace, Faults], **changes: Any) -> np.ndarray:
        trial = Trial({**self.planted, **faults}, self.routes, **changes)
        return self.error - self.residual_of(self.simulator.run(self.stage, trial))

    def residual_of(self, outcome: Outcome) -> np.ndarray:
        ratios = np.asarray(self.judgement.error(outcome), np.float64) / self.judgement.floor
        return np.nan_to_num(ratios, nan=1e15).clip(-1e15, 1e15)

    def products(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """The mean product at each position."""
        return np.einsum("pc,pc->p", one, other) / self.counts

    def squares(self, residual: np.ndarray) -> np.ndarray:
        return self.products(residual, residual)

    def median(self, residual: np.ndarray) -> float:
        return float(np.sqrt(np.median(self.squares(residual)[self.shown])))

    def misfit(self, residual: np.ndarray) -> float:
        """Grows slowly, so that a few tokens routed the other way do not decide it."""
        return float((np.log1p(self.squares(residual)).sum() - self._earlier) / self.shown.sum())

    def step(self, here: np.ndarray, there: np.ndarray) -> tuple[float, float]:
        """How far from one residual towards another a line comes closest to zero, and the share that it removes."""
        slope, own = here - there, self.squares(here)
        weights = 1 / (1 + own + self.squares(there))
        along, length = weights @ self.products(here, slope), weights @ self.squares(slope) + 1e-300
        return float(along / length), float(along**2 / (length * (weights @ own) + 1e-300))

    def promise(self, residual: np.ndarray) -> float:
        """The share of the error that lies in the direction in which a trial has moved the output."""
        step, share = self.step(self.error, residual)
        return share * (step > 0)
