"""Holds gradients against their floors, allowing for the routes that a sound engine could have taken."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxref.diagnosis.backward.passes import Differentiator, Pass
from jaxref.diagnosis.backward.targets import Target, with_experts_together
from jaxref.diagnosis.dumps.values import UNITS, Values
from jaxref.diagnosis.engine.simulator import Routes, Simulator, Stage, Trial
from jaxref.diagnosis.findings import Finding, Gauge
from jaxref.diagnosis.floors.judgement import SAMPLES, differ
from jaxref.diagnosis.floors.routes import JITTERS, ROUNDS, TRIES
from jaxref.diagnosis.forward.figures import taken_routes
from jaxref.diagnosis.reports.parts import TakenRoute
from jaxref.errors import CheckpointError
from jaxref.hooks.modes import EXACT

MOST_SAMPLES = 24
SAMPLED_PRODUCTS = 1 << 32  # weights times tokens, over all the noisy runs, if that allows more runs than the fewest
MOST_NEAR_CALLS = 96  # each costs a backward pass to try
MARGIN = 1.3  # on a kernel's limits, since a model's sites stand for its primitives only roughly. It is fitted
OF_WHOLE_TENSORS = ("size", "scale", "bias")  # the tests that a token's unknown route does not upset


@dataclass(frozen=True)
class Judgement:
    targets: Sequence[Target]
    gauges: dict[str, Gauge]
    routes: Routes  # those adopted. A row of -1 is the router's own
    routes_free: bool  # whether the floor includes what other routes would do
    findings: dict[str, Finding]

    @property
    def faulty(self) -> list[Target]:
        return [target for target in self.targets if self.findings[target.name].faulty]

    def finding(self, name: str, given: np.ndarray) -> Finding:
        axes = ["element"] if given.ndim == 1 else [*["matrix"] * (given.ndim - 2), "row", "column"]
        tests = OF_WHOLE_TENSORS if self.routes_free else None
        return self.gauges[name].finding(given, len(self.targets), axes, MARGIN, tests)


def judge(model: Differentiator, targets: Sequence[Target], known: Sequence[TakenRoute]) -> tuple[Judgement, list]:
    """Also gives the routes that the engine took and float64 would not. `known` are some that its logits showed."""
    if not model.spec.routers:
        return _measure(model, targets, {}, {}), []
    routers = _Routers(model)
    routes = routers.with_taken({}, *((call.layer, call.position, call.taken) for call in known))
    judgement, tried = _measure(model, targets, routes, routers.held(routes)), set[tuple]()
    for _ in range(ROUNDS):
        if not judgement.faulty or not (calls := [each for each in routers.near(routes) if each not in tried]):
            break
        if len(calls) > MOST_NEAR_CALLS:
            free = _measure(model, with_experts_together(targets), routes, routes, routers)
            return free, routers.taken(routes)
        tried.update(calls)
        if (routes := _search(model, routers, judgement, calls)) is judgement.routes:
            break
        judgement = _measure(model, targets, routes, routers.held(routes))
    return judgement, routers.taken(routes)


def _measure(
    model: Differentiator, targets: Sequence[Target], routes: Routes, held: Routes, free: "_Routers | None" = None
) -> Judgement:
    """The noisy runs take the `held` routes."""
    gauges: dict[str, Gauge] = {}

    def start(target: Target, exact: np.ndarray) -> None:
        if not np.isfinite(exact).all():
            raise CheckpointError(f"the model's own gradient of {target.name} is not finite, so nothing can be judged")
        gauges[target.name] = Gauge(exact, model.profile.unit, UNITS[target.given.dtype.name])

    model.run(targets, Pass(routes=routes), start)
    spec = model.spec
    weights = (weight for place in (None, *range(spec.layers)) for weight in spec.weights_of(place).values())
    cost = sum(math.prod(weight.shape) for weight in weights) * len(model.tokens)
    for seed in range(1, int(np.clip(SAMPLED_PRODUCTS // cost, SAMPLES, MOST_SAMPLES)) + 1):
        how = Pass(seed, held, free.jitter(seed, JITTERS[0]) if free else {})
        model.run(targets, how, lambda target, noisy: gauges[target.name].add(noisy))
    judgement = Judgement(targets, gauges, routes, bool(free), {})
    return replace(judgement, findings={each.name: judgement.finding(each.name, each.given) for each in targets})


def _search(model: Differentiator, routers: "_Routers", judgement: Judgement, calls: list[tuple]) -> Routes:
    """Tries each near call the other way, and keeps it if the gradients then fit better."""
    targets, gauges = judgement.targets, judgement.gauges

    def misfit(found: dict[str, np.ndarray]) -> float:
        return sum(np.log1p(gauges[each.name].over_floor(each.given - found[each.name]) ** 2) for each in targets)

    routes, best = judgement.routes, misfit({name: gauge.exact for name, gauge in gauges.items()})
    for call in calls:
        tried = routers.with_taken(routes, call)
        if (fit := misfit(model.gradients(targets, Pass(routes=tried)))) < best:
            routes, best = tried, fit
    return routes


class _Routers:
    """What the forward pass says of the routes. A call is a layer, a position and the experts taken."""

    def __init__(self, model: Differentiator) -> None:
        spec, self._model = model.spec, model
        self._simulator = Simulator(model.executor, EXACT, len(model.tokens))
        self._stage = Stage(model.tokens, range(spec.layers), "stream", Values(np.zeros((1, spec.width))))
        self._own = self._routings()
        held = {layer: own.routes for layer, own in self._own.items()}
        noisy = [self._routings(routes=held, profile=model.profile, seed=seed) for seed in range(1, SAMPLES + 1)]
        self._floors = {
            layer: np.sqrt(np.mean([(each[layer].merit - own.merit) ** 2 for each in noisy], axis=0))
            for layer, own in self._own.items()
        }

    def held(self, routes: Routes) -> Routes:
        return {layer: routing.routes for layer, routing in self._routings(routes=routes).items()}

    def jitter(self, seed: int, spread: float) -> dict[int, np.ndarray]:
        random = np.random.default_rng(seed)
        return {layer: spread * floor * random.normal(size=floor.shape) for layer, floor in self._floors.items()}

    def near(self, routes: Routes) -> list[tuple]:
        """The calls that rounding could have made otherwise, the lowest layer's and the likeliest first."""
        held, calls = self.held(routes), Counter[tuple]()
        for seed in range(2 * TRIES):
            jitter = self.jitter(seed, JITTERS[seed % len(JITTERS)])
            for layer, routing in self._routings(routes=held, jitter=jitter).items():
                for position in np.flatnonzero(differ(routing.preferred, held[layer])):
                    calls[layer, int(position), tuple(sorted(routing.preferred[position].tolist()))] += 1
        return sorted(calls, key=lambda call: (call[0], -calls[call]))

    def with_taken(self, routes: Routes, *calls: tuple) -> Routes:
        copies = {layer: np.array(routes.get(layer, np.full_like(own.routes, -1))) for layer, own in self._own.items()}
        for layer, position, experts in calls:
            copies[layer][position] = experts
        return copies

    def taken(self, routes: Routes) -> list[TakenRoute]:
        return list(taken_routes(self._routings(routes=routes)))

    def _routings(self, **trial: Any) -> dict[int, Any]:
        return self._simulator.run(self._stage, Trial(**trial)).routings
