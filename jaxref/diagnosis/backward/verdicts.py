"""Holds gradients against their floors, allowing for the routes that a sound engine could have taken."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.diagnosis.backward.targets import Target, with_experts_together
from jaxref.diagnosis.dumps.values import UNITS, Values
from jaxref.diagnosis.engine.simulator import Routes, Stage, Trial
from jaxref.diagnosis.findings import Finding
from jaxref.diagnosis.floors.gauge import Gauge
from jaxref.diagnosis.floors.judgement import SAMPLES, Judgement, Standard, measure, routes_of
from jaxref.diagnosis.floors.routes import ROUNDS, Call, forced, jitter, near_calls
from jaxref.diagnosis.reports.parts import TakenRoute
from jaxref.errors import CheckpointError
from jaxref.spec import MainPlace

MOST_SAMPLES = 24
SAMPLED_PRODUCTS = 1 << 32  # weights times tokens, over all the noisy runs, if that allows more runs than the fewest
MOST_NEAR_CALLS = 96  # each costs a backward pass to try
MARGIN = 1.3  # on a kernel's limits, since a model's sites stand for its primitives only roughly. It is fitted
OF_WHOLE_TENSORS = ("size", "scale", "bias")  # the tests that a token's unknown route does not upset


class Gradients:
    """The `targets`, each held to a `standard`. `forward` has the floors of the routers, if there are any."""

    def __init__(self, standard: Standard, loss: Any, targets: Sequence[Target], forward: Judgement | None) -> None:
        self.standard, self.loss, self.targets, self.gauges = standard, loss, targets, dict[str, Gauge]()
        self.forward = forward
        self.routings = forward.run(routes=standard.trial.routes).routings if forward else {}
        self._run(targets, standard.trial, self._open_gauge)
        spec, tokens = standard.simulator.spec, standard.simulator.context
        weights = (weight for place in (None, *range(spec.layers)) for weight in spec.weights_of(place).values())
        affordable = SAMPLED_PRODUCTS // (tokens * sum(math.prod(weight.shape) for weight in weights))
        for trial in standard.noisy_trials(routes_of(self.routings), int(np.clip(affordable, SAMPLES, MOST_SAMPLES))):
            if forward and standard.routes_free:
                trial = replace(trial, jitter=jitter(forward.merit_floors, trial.seed))
            self._run(targets, trial, lambda target, noisy: self.gauges[target.name].add(noisy))
        self.findings = {each.name: self.finding(each.name, each.given) for each in targets}
        self.faulty = [each for each in targets if self.findings[each.name].faulty]

    def finding(self, name: str, given: np.ndarray) -> Finding:
        axes = ["element"] if given.ndim == 1 else [*["matrix"] * (given.ndim - 2), "row", "column"]
        tests = OF_WHOLE_TENSORS if self.standard.routes_free else None
        return self.gauges[name].finding(given, len(self.targets), axes, MARGIN, tests)

    def run(self, targets: Sequence[Target], loss: Any = None, **changes: Any) -> dict[str, np.ndarray]:
        """The exact run again, with these changes to its trial, or of another `loss`."""
        found, trial = dict[str, np.ndarray](), replace(self.standard.trial, **changes)
        self._run(targets, trial, lambda target, x: found.update({target.name: x}), loss)
        return found

    def _open_gauge(self, target: Target, exact: np.ndarray) -> None:
        if not np.isfinite(exact).all():
            raise CheckpointError(f"the model's own gradient of {target.name} is not finite, so nothing can be judged")
        self.gauges[target.name] = Gauge(exact, self.standard.profile.unit, UNITS[target.given.dtype.name])

    def _run(
        self, targets: Sequence[Target], trial: Trial, collect: Callable[[Target, np.ndarray], None], loss: Any = None
    ) -> None:
        roles: dict[MainPlace, set[str]] = {}
        for target in targets:
            roles.setdefault(target.place, set()).update(target.roles)

        def arrange(place: MainPlace, found: dict[str, np.ndarray]) -> None:
            for target in targets:
                if target.place == place:
                    collect(target, target.arranged(found))

        if targets:
            self.standard.simulator.gradients(loss or self.loss, roles, trial, arrange)


def judge_gradients(
    standard: Standard, tokens: np.ndarray, loss: Any, targets: Sequence[Target], known: Sequence[TakenRoute]
) -> Gradients:
    """`known` are routes that the engine's logits showed."""
    if not ((spec := standard.simulator.spec).routers and targets):
        return Gradients(standard, loss, targets, None)
    unknown = Values(np.zeros((len(tokens), spec.width * spec.streams), np.float32))
    (forward,) = measure(standard, [Stage(tokens, range(spec.layers), "stream", unknown)])
    routes = forced(forward, {}, *((call.layer, call.position, call.taken) for call in known))
    judged, tried = Gradients(standard.with_routes(routes), loss, targets, forward), set[Call]()
    for _ in range(ROUNDS):
        near = near_calls(forward, routes_of(judged.routings)) if judged.faulty else []
        if len(calls := [call for call in near if call not in tried]) > MOST_NEAR_CALLS:
            return Gradients(replace(judged.standard, routes_free=True), loss, with_experts_together(targets), forward)
        tried.update(calls)
        if not calls or (better := _search_by_call(judged, forward, calls)) is None:
            break
        judged = Gradients(standard.with_routes(better), loss, targets, forward)
    return judged


def _search_by_call(judged: Gradients, forward: Judgement, calls: Sequence[Call]) -> Routes | None:
    """A gradient sums over positions, so each call is tried alone, and kept if it fits better. None if none does."""
    targets, gauges = judged.targets, judged.gauges

    def misfit(found: dict[str, np.ndarray]) -> float:
        return sum(np.log1p(gauges[each.name].over_floor(each.given - found[each.name]) ** 2) for each in targets)

    routes, best = None, misfit({name: gauge.exact for name, gauge in gauges.items()})
    for call in calls:
        tried = forced(forward, routes or judged.standard.trial.routes, call)
        if (fit := misfit(judged.run(targets, routes=tried))) < best:
            routes, best = tried, fit
    return routes
