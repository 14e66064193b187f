"""Tries proposals. Each gets a run or two, and the few that point the right way get the runs that fit them."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from jaxref.diagnosis.causes.hypotheses import FITTED, Dial, Hypothesis, Proposal, Variants
from jaxref.diagnosis.causes.screen import Places, Screen

FOLLOWED, FOLLOWED_IF_DEAR = 5, 2
LEAST_PROMISE = 0.02
SECANT_STEPS = 10
PROGRESS = 0.005  # in the misfit, below which a step has failed
AS_GOOD = 1.02  # times the best misfit
ALIKE = 1e-3


@dataclass(frozen=True)
class Attempt:
    hypothesis: Hypothesis
    scope: Places  # the places that it changes
    misfit: float
    median: float  # of the scores that it leaves, from where the fault begins
    twins: tuple[str, ...] = ()  # other things whose scaling has the same effect
    dial: Dial | None = None  # whose number was fitted

    @property
    def rank(self) -> float:
        return self.misfit * self.hypothesis.handicap * (FITTED if self.dial else 1)


@dataclass(frozen=True)
class _Lead:
    promise: float
    follow: Callable[[], Iterable[Attempt]]
    subject: str | None = None
    step: float = 0.0


class Fitter:
    def __init__(self, screen: Screen) -> None:
        self.screen, self._tried = screen, set[tuple[str, Places]]()

    def attempts(self, proposals: Iterable[Proposal], scope: Places) -> Iterator[Attempt]:
        leads: list[_Lead] = []
        for proposal in proposals:
            first, *others = proposal.proposals if isinstance(proposal, Variants) else [proposal]
            if not self._is_new(first.at(first.starts[0]) if isinstance(first, Dial) else first, scope):
                continue
            if isinstance(first, Dial):
                leads.append(self._probe(first, scope))
                promise = leads[-1].promise
            else:
                attempt, residual = self.tried(first, scope)
                yield attempt
                promise = self.screen.promise(residual)
            if others:
                leads.append(_Lead(promise, functools.partial(self.attempts, others, scope)))
        yield from self._followed(leads)

    def tried(self, hypothesis: Hypothesis, scope: Places) -> tuple[Attempt, np.ndarray]:
        screen, faults = self.screen, self.screen.faults(hypothesis, scope)
        residual = screen.residual(faults) if faults else screen.error
        return Attempt(hypothesis, tuple(faults), screen.misfit(residual), screen.median(residual)), residual

    def _is_new(self, hypothesis: Hypothesis, scope: Places) -> bool:
        """Two scopes may differ only in places that a hypothesis does not touch."""
        key = hypothesis.words, tuple(self.screen.faults(hypothesis, scope))
        new = bool(key[1]) and key not in self._tried
        self._tried.add(key)
        return new

    def _followed(self, leads: list[_Lead]) -> Iterator[Attempt]:
        alike: list[list[_Lead]] = []
        for lead in leads:
            if group := next((group for group in alike if _are_twins(group[0], lead)), None):
                group.append(lead)
            else:
                alike.append([lead])
        alike.sort(key=lambda group: -group[0].promise)
        for first, *twins in alike[: FOLLOWED_IF_DEAR if self.screen.dear else FOLLOWED]:
            if first.promise > max(LEAST_PROMISE, alike[0][0].promise / 8):
                yield from (replace(each, twins=tuple(str(twin.subject) for twin in twins)) for each in first.follow())

    def _probe(self, dial: Dial, scope: Places) -> _Lead:
        screen, guesses, starts, step = self.screen, list(dial.starts), list[tuple[float, float]](), 0.0
        if dial.own is not None:
            near = guesses.pop(0)
            step, promise = screen.step(
                screen.error, screen.error - screen.response(screen.faults(dial.at(near), scope))
            )
            starts.append((promise, _within_reach(dial, dial.own, dial.own + step * (near - dial.own))))
        starts += [(screen.promise(self.tried(dial.at(each), scope)[1]), each) for each in guesses if each != dial.own]
        promise, start = max(starts)
        return _Lead(promise, functools.partial(self._fit, dial, scope, start), dial.subject, step)

    def _fit(self, dial: Dial, scope: Places, value: float) -> Iterator[Attempt]:
        """The secant method; then the roundest value that is as good."""
        screen, failures = self.screen, 0
        attempts, best, residual = dict[float, Attempt](), dial.own, screen.error
        if best is None:
            best = 1.05 * value
            attempts[best], residual = self.tried(dial.at(best), scope)
        residuals, least = {best: residual}, screen.misfit(residual)
        for _ in range(SECANT_STEPS * (value != best)):
            attempts[value], residuals[value] = self.tried(dial.at(value), scope)
            failures += attempts[value].misfit > least - PROGRESS
            if attempts[value].misfit < least:
                best, least = value, attempts[value].misfit
            near = min(residuals.keys() - {best}, key=lambda other: abs(other - best))
            residuals = {each: residuals[each] for each in (best, near)}
            aim = _within_reach(dial, best, best + (near - best) * screen.step(residuals[best], residuals[near])[0])
            value = aim if value == best or abs(aim - best) < abs(value - best) / 2 else (best + value) / 2
            if failures == 3 or value in attempts or value == dial.own:
                break
        if best == dial.own:
            return
        found, slope = attempts[best], (residuals[near] - residuals[best]) / (near - best)
        for value in dict.fromkeys(float(f"{best:.{digits}g}") for digits in range(1, 10)):
            if value == best or screen.misfit(residuals[best] + (value - best) * slope) > AS_GOOD * least:
                continue
            if (rounder := self.tried(dial.at(value), scope)[0]).misfit <= AS_GOOD * least:
                found = rounder
                break
        yield replace(found, dial=dial)


def _within_reach(dial: Dial, here: float, value: float) -> float:
    if dial.signed:
        reach = 8 * max(abs(here), 1)
        return min(max(value, here - reach), here + reach)
    return min(max(value, here / 32), 32 * here)


def _are_twins(one: _Lead, other: _Lead) -> bool:
    figures = (one.promise, other.promise), (one.step, other.step)
    return bool(one.subject and other.subject) and all(math.isclose(*pair, rel_tol=ALIKE) for pair in figures)
