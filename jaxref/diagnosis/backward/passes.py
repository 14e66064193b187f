"""Runs a model's backward pass exactly, or with an engine's noise, or cut at a site."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxref.diagnosis.backward.hook import BothWays, RowTerms, Totals, with_errors
from jaxref.diagnosis.backward.targets import Target
from jaxref.diagnosis.engine.noise import LOST_TERMS, SUMMING, Noise, Profile
from jaxref.diagnosis.engine.simulator import OnRun, Routes, rerouted
from jaxref.diagnosis.precisions import F16_SMALLEST_NORMAL, F32_UNIT, Precision
from jaxref.gradients import FLOAT64, Widened
from jaxref.hooks.scope import Hook
from jaxref.running.backward import Arrays, backward
from jaxref.running.budget import default_budget
from jaxref.running.executor import Executor
from jaxref.running.rows import for_loss, with_shares
from jaxref.spec import Place

ROW_TERM_UNITS = 6.0  # of float32, in which the term is two sums over a head's channels. It is fitted
MOST_WHOLE_PATTERN = 2048  # tokens. Past this a pattern is too large to hold, and the floor goes without its row terms
PASSES = 3  # forward passes that one backward pass costs


@dataclass(frozen=True)
class Pass:
    """How one run departs from the exact one. A seed of 0 has no noise."""

    seed: int = 0
    routes: Routes = field(default_factory=dict)
    jitter: dict[int, np.ndarray] = field(default_factory=dict)
    cut: tuple[Place, str] | None = None  # a site that the gradient does not go through


class Differentiator:
    def __init__(self, executor: Executor, tokens: np.ndarray, mask: Any, profile: Profile, on_run: OnRun) -> None:
        self.executor, self.spec, self.tokens, self.profile = executor, executor.spec, tokens, profile
        self.batch, self._on_run = with_shares(for_loss(self.spec, tokens, mask, None, None, FLOAT64)[1]), on_run

    def run(self, targets: Sequence[Target], how: Pass, collect: Callable[[Target, np.ndarray], None]) -> None:
        roles: dict[Place, set[str]] = {None: set()}  # with a variable at the ends, the head's sites are run
        for target in targets:
            roles.setdefault(target.place, set()).update(target.roles)
        smallest_normal = F16_SMALLEST_NORMAL * (self.profile.precision == Precision.F16)
        errors = float(len(self.tokens)), self.profile.unit, SUMMING * F32_UNIT, smallest_normal, np.uint32(how.seed)

        def arrange(place: Place, gradients: Arrays) -> None:
            found = {role: np.asarray(_summed(x, *errors) if how.seed else x) for role, x in gradients.items()}
            for target in targets:
                if target.place == place:
                    collect(target, target.arranged(found))

        variables = {place: Widened(tuple(sorted(own))) for place, own in roles.items()}
        hooks = {place: self._hooks(place, how) for place in (None, *range(self.spec.layers))}
        backward(self.executor, self.batch, variables, arrange, budget=default_budget() // 4, hooks=hooks)
        self._on_run(PASSES)

    def gradients(self, targets: Sequence[Target], how: Pass) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        self.run(targets, how, lambda target, gradient: found.update({target.name: gradient}))
        return found

    def _hooks(self, place: Place, how: Pass) -> tuple[Hook, ...]:
        spec, time = self.spec, self.batch.targets.shape[1]
        seed = how.seed * (spec.layers + 1) + (spec.layers if place is None else place)
        noise = Noise.of(self.profile if how.seed else None, spec, place, seed)
        unit = self.profile.unit if how.seed else 0.0
        passes = np.array([how.cut != (place, name) for name in spec.sites_of(place)], np.float64)
        if place is None:
            lost = np.random.default_rng(seed).exponential(
                LOST_TERMS * F32_UNIT * spec.vocab * bool(how.seed), (1, time)
            )
            return (BothWays(noise, unit, passes, Totals(lost, self.batch.shares)),)
        row_unit = max(unit, ROW_TERM_UNITS * F32_UNIT * bool(how.seed))
        row_terms = (RowTerms(row_unit, np.uint32(seed)),) * (time <= MOST_WHOLE_PATTERN)
        if not (router := spec.routers.get(place)):
            return BothWays(noise, unit, passes), *row_terms
        noise, rerouter = rerouted(noise, router, how.jitter.get(place), how.routes.get(place), time, records=False)
        return BothWays(noise, unit, passes), *row_terms, rerouter


_summed = jax.jit(with_errors)
