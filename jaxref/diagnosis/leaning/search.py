"""Finds the direction along which an error leans, and says whether a sound engine could lean so far.

Rounding errors are independent between elements, and a bug's are not. So the error's projection on a bug's effect shows
far more than its size does. A survey proposes directions, a run measures each, and the best must pass every test here.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize, stats

from jaxref.diagnosis.engine.nudges import Direction, Nudges
from jaxref.diagnosis.engine.simulator import Stage
from jaxref.diagnosis.floors.judgement import SAMPLES, Standard
from jaxref.diagnosis.floors.scores import TINY
from jaxref.diagnosis.leaning.errors import EvenErrors
from jaxref.diagnosis.leaning.sound import allowed_change, sound_effects
from jaxref.diagnosis.leaning.survey import Lead, Survey
from jaxref.hooks.sites import Holds

# These figures are fitted to sound engines.
LEAST_SHARE = 0.2  # of the error's length. Errors that no simulation has can lean a little along any direction
STANDS_OUT = 5.0  # times the spread of the shares along the other directions
FALSE_ALARMS = 1e-3  # that the noisy runs' test alone would raise, if all the directions were independent
PROMISING, EVIDENT = 0.8, 0.4  # a lead needs this much of the smallest share, or else this share
LEADS, NEARLY = 6, 0.6  # at most so many are run, if they have this much of the best one's share
AS_GOOD = 0.9  # of the best share
APART = 2.0  # spreads, by which the best must explain more than a direction in another layer
DOUBT = 3.0  # and more than a change that a sound engine may make
CLOSE_ENOUGH = 0.005  # of a change. Each further digit of it costs a run
MOST_SAMPLES, FITTING_STEPS, SIZING_STEPS = 32, 3, 5


@dataclass(frozen=True)
class Lean:
    twins: tuple[Direction, ...]  # the first has the factor
    factor: float
    error: float  # of the factor: one standard deviation
    stage: Stage  # in whose output it shows most
    rival: Direction | None  # one in another place that fits nearly as well
    below_rounding: bool  # whether the error passed by its size


@dataclass(frozen=True)
class Leaning:
    lean: Lean | None
    smallest: float  # the share of the error's length from which a fault would have been found, if none was


@dataclass(frozen=True)
class _Fit:
    lead: Lead
    step: float  # the change that was run
    change: float
    effect: np.ndarray  # of length 1
    length: float  # of the effect of a change of 1
    share: float


def leaning_of(errors: EvenErrors, standard: Standard, *, faulty: bool) -> Leaning:
    """A lean is a fault. If the error is `faulty` by its size already, only the place is in question."""
    search = _Search(errors, standard)
    lean = search.lean(faulty=faulty)
    return Leaning(lean, math.inf if faulty or lean else search.smallest)


class _Search:
    def __init__(self, errors: EvenErrors, standard: Standard) -> None:
        self._errors, self._standard, self._simulator = errors, standard, standard.simulator
        self._vector, self._survey = errors.vector, Survey.of(errors, errors.vector)
        self._chance = FALSE_ALARMS / max(len(self._survey.directions) * standard.peers, 1)
        self._spreads = float(stats.norm.isf(self._chance / 2))
        self._least = max(LEAST_SHARE, self._spreads * errors.elements**-0.5)

    @property
    def smallest(self) -> float:
        return max(self._least, STANDS_OUT * self._survey.chance)

    def lean(self, *, faulty: bool) -> Lean | None:
        if self._leads() and not faulty:
            self._allow_for_sound_changes()
        leads = self._leads()
        fits = sorted(self._fits(leads, [each.change for each in leads]), key=lambda fit: -abs(fit.share))
        if not fits or abs(fits[0].share) < LEAST_SHARE:
            return None
        fits = [self._refined(fit) if abs(fit.share) > AS_GOOD * abs(fits[0].share) else fit for fit in fits]
        best, *others = sorted(fits, key=lambda fit: -abs(fit.share))
        rest = self._vector - best.share * best.effect
        spread = max(Survey.of(self._errors, rest).chance, float(np.linalg.norm(rest)) * self._errors.elements**-0.5)
        if abs(best.share) < STANDS_OUT * spread:
            return None
        if not faulty and (self._is_allowed(best, others, spread) or not (spread := self._beyond_noise(best, spread))):
            return None
        rival = next((each.lead.twins[0] for each in others if _are_rivals(best, each, spread)), None)
        stage = self._errors.stage_with_most(best.effect * self._vector)
        change, error = self._sized(best, spread)
        return Lean(best.lead.twins, 1 + change, error, stage, rival, below_rounding=not faulty)

    def _leads(self) -> list[Lead]:
        if self._survey.shares.max(initial=0) < min(PROMISING * self.smallest, max(EVIDENT, self._least)):
            return []
        leads = list(itertools.islice(self._survey.leads(self._plainness), LEADS))
        return [each for each in leads if each.share > min(NEARLY * leads[0].share, self._least)]

    def _plainness(self, direction: Direction) -> Any:
        knob, place = direction.knob, direction.places[0]
        site = self._simulator.spec.sites_of(place).get(knob.name)
        usual = site is not None and site.holds in (Holds.QUERY, Holds.UPDATE, Holds.LOGITS)
        return len(direction.places), direction.member is not None, knob.setting != "scale", not usual

    def _allow_for_sound_changes(self) -> None:
        if effects := sound_effects(self._errors, self._standard.profile):
            stack = np.stack(effects, axis=1, dtype=np.float64)
            shares = optimize.lsq_linear(stack, self._vector, (0, 1), method="bvls").x
            explained = (stack @ shares).astype(np.float32)
            self._vector = self._vector - explained
            if np.linalg.norm(explained) > LEAST_SHARE / 2:
                self._survey = Survey.of(self._errors, self._vector)

    def _fits(self, leads: Sequence[Lead], steps: Sequence[float]) -> Iterator[_Fit]:
        """Each by the secant over its step. Only a scale can be negative."""
        spec, context, directions = self._simulator.spec, self._simulator.context, [each.twins[0] for each in leads]
        pairs = zip(directions, steps, strict=True)
        steps = [step if each.knob.setting in ("scale", "weight") else max(step, -0.99) for each, step in pairs]
        still = {place: Nudges.none(spec, place, context) for place in (None, *self._errors.places) if leads}
        trials = [
            {"hooks": {at: (own.turned(knob, step, member) if at in places else own,) for at, own in still.items()}}
            for (places, knob, member), step in zip(directions, steps, strict=True)
        ]
        for lead, step, effect in zip(leads, steps, self._errors.changes(trials), strict=False):
            size = float(np.linalg.norm(effect)) + TINY
            effect /= math.copysign(size, step)
            share, length = float(effect @ self._vector), size / abs(step)
            yield _Fit(lead, step, share / length, effect, length, share)

    def _refined(self, fit: _Fit) -> _Fit:
        """A large change is not in proportion to its effect."""
        step = fit.lead.change
        for _ in range(FITTING_STEPS):
            if abs(fit.change - step) * min(abs(fit.change), 1) < 0.01:
                break
            step, again = fit.change, next(self._fits([fit.lead], [fit.change]))
            fit = again if abs(again.share) > AS_GOOD * abs(fit.share) else fit
        return fit

    def _sized(self, fit: _Fit, spread: float) -> tuple[float, float]:
        """The change that asks for no more once it is run, by the secant method. Its error includes what is left."""

        def lacking(fit: _Fit) -> float:
            return self._errors.share_along(fit.effect, self._vector) / fit.length - fit.step

        slope = 1.0
        for runs in itertools.count():
            change, noise = fit.step + lacking(fit) / slope, spread / fit.length / slope
            left = abs(change - fit.step) * min(abs(change), 1)  # a small change is in proportion to its effect
            if left < max(noise / 2, CLOSE_ENOUGH * abs(change)) or runs == SIZING_STEPS:
                break
            again = next(self._fits([fit.lead], [change]))
            if again.step == fit.step or not abs(again.share) > AS_GOOD * abs(fit.share):
                break
            fit, slope = again, max((lacking(fit) - lacking(again)) / (again.step - fit.step), 0.1)
        return change, math.hypot(noise, left)

    def _is_allowed(self, best: _Fit, others: Sequence[_Fit], spread: float) -> bool:
        """Whether a change that a sound engine may make explains as much."""
        allowed = allowed_change(self._standard.profile, self._simulator.context)
        good = (fit for fit in (best, *others) if best.share**2 - fit.share**2 <= (DOUBT * spread) ** 2)
        return any(abs(fit.change) < allowed + APART * spread / fit.length for fit in good)

    def _beyond_noise(self, fit: _Fit, least: float) -> float:
        """The spread of the noisy runs' shares, or 0 if the fit is within it.

        They have the errors that all positions share, such as the first token's. More are made while it is in doubt.
        """
        totals, by_rows = list[float](), list[float]()
        for noise in self._noise():
            rows = self._errors.by_row(noise * fit.effect)
            totals.append(float(rows.sum()) ** 2)
            by_rows.append(float(rows @ rows))
            if len(totals) >= SAMPLES:
                spread = math.sqrt(max(np.mean(totals), np.mean(by_rows))) + TINY
                if abs(fit.share) > spread * stats.t.isf(self._chance / 2, len(totals)):
                    return max(spread, least)
                if abs(fit.share) < spread * self._spreads * PROMISING:
                    break
        return 0.0

    def _noise(self) -> Iterator[np.ndarray]:
        """Other runs than those that made the floor."""
        standard = self._standard
        for first in range(1 + SAMPLES, 1 + SAMPLES + MOST_SAMPLES, SAMPLES):
            noisy: dict[str, Any] = {"profile": standard.profile, "rough": standard.rough}
            noisy |= {"routes": standard.trial.routes} if standard.routes_free else {}
            trials: Iterable[dict[str, Any]] = (noisy | {"seed": seed} for seed in range(first, first + SAMPLES))
            yield from self._errors.as_errors(trials)


def _are_rivals(best: _Fit, other: _Fit, spread: float) -> bool:
    """Whether the other lies elsewhere, and the best explains too little that it does not."""
    likeness = float(best.effect @ other.effect)
    beyond = abs(best.share - likeness * other.share) / math.sqrt(max(1 - likeness**2, 1e-6))
    elsewhere = other.lead.twins[0].places != best.lead.twins[0].places
    return elsewhere and (beyond < APART * spread or best.share**2 - other.share**2 < (APART * spread) ** 2)
