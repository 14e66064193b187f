"""Holds one stage of a dump against its floor, allowing for the routes that a sound engine could have taken."""

from dataclasses import replace

import numpy as np

from jaxref.diagnosis.engine.noise import Profile
from jaxref.diagnosis.engine.simulator import Outcome, Routes, Simulator, Stage, Trial
from jaxref.diagnosis.floors.judgement import SAMPLES, Judgement, differ, measure
from jaxref.diagnosis.floors.scores import NOTICEABLE

# These figures are fitted.
CONFIRMING_SAMPLES, BEYOND_DOUBT = 32, 2.0  # a floor of few runs can be half the true one at some position
TRIES, ROUNDS = 16, 4
JITTERS = (1.5, 3.0)  # times a merit's floor, by turns
REACH = 12.0  # times the merits' floor: no jitter crosses a wider margin
BETTER = 0.8  # a route is adopted if it scores this share of the one before
CROWDED = 0.25  # if rounding reroutes this share of the tokens, their routes cannot be found one by one


def judge(simulator: Simulator, stage: Stage, profile: Profile, peers: int, trial: Trial | None = None) -> Judgement:
    """`peers` is the number of stages in the dump."""
    (first,) = measure(simulator, [stage], profile, peers, trial or Trial())
    return with_routes(simulator, stage, first)


def with_routes(simulator: Simulator, stage: Stage, judgement: Judgement) -> Judgement:
    """A first judgement of `stage`, once the routes that fit have been looked for."""

    def with_routes_found(judgement: Judgement) -> Judgement:
        routes = _search_routes(simulator, judgement)
        return judgement if routes is None else _again(simulator, stage, judgement, routes=routes)

    if judgement.rerouted < CROWDED:
        return with_routes_found(judgement)
    # In one block each token's route shows in that token's output alone, so a search succeeds even in a crowd.
    if len(judgement.merit_floors) <= 2 and not (judgement := with_routes_found(judgement)).faulty:
        return judgement
    judgement = _again(simulator, stage, replace(judgement, routes_free=True))
    return with_routes_found(judgement) if judgement.faulty else judgement


def confirmed(simulator: Simulator, stage: Stage, judgement: Judgement) -> Judgement:
    """Where only single positions fail, and narrowly, the same limits are applied to a floor of more runs."""
    failed = {test for test, share in judgement.scores.shares.items() if share > 1}
    if failed != {"position"} or judgement.scores.excess > BEYOND_DOUBT:
        return judgement
    return _again(simulator, stage, judgement, samples=CONFIRMING_SAMPLES)


def _again(
    simulator: Simulator, stage: Stage, before: Judgement, routes: Routes | None = None, samples: int = SAMPLES
) -> Judgement:
    trial = replace(before.trial, routes={**before.trial.routes, **(routes or {})})
    return next(measure(simulator, [stage], before.profile, before.scores.peers, trial, before.routes_free, samples))


def _search_routes(simulator: Simulator, judgement: Judgement) -> Routes | None:
    """Jitters the routers at the positions that fit badly, and keeps what fits better. None if nothing does."""
    stage, floors, random = judgement.stage, judgement.merit_floors, np.random.default_rng(0)
    outcome, scores, found = judgement.exact, judgement.scores.positions, None
    free = {layer: np.full_like(routing.routes, -1) for layer, routing in outcome.routings.items()}
    routes = {layer: np.array(judgement.trial.routes.get(layer, unforced)) for layer, unforced in free.items()}
    unseen = np.zeros(stage.first_position)
    for _ in range(ROUNDS):
        best = np.concatenate([unseen, scores])
        suspects = (best > NOTICEABLE) & _near_calls(outcome, judgement)
        best, adopted = best * BETTER, np.zeros(len(best), bool)
        freed = {layer: np.where(suspects[:, None], -1, held) for layer, held in routes.items()}
        for attempt in range(TRIES):
            if not (suspects & ~(adopted & (best < NOTICEABLE))).any():
                break
            spread = JITTERS[attempt % len(JITTERS)] * suspects[:, None]
            jitter = {layer: spread * floor * random.normal(size=floor.shape) for layer, floor in floors.items()}
            tried = simulator.run(stage, replace(judgement.trial, routes=freed, jitter=jitter))
            fit = np.concatenate([unseen, judgement.scores_of(tried).positions])
            changed = [differ(each.routes, outcome.routings[layer].routes) for layer, each in tried.routings.items()]
            better = suspects & (fit < best) & np.any(changed, axis=0)
            best[better], adopted = fit[better], adopted | better
            for layer, routing in tried.routings.items():
                routes[layer][better] = routing.routes[better]
        if not adopted.any():
            break
        outcome = simulator.run(stage, replace(judgement.trial, routes=routes))
        scores, found = judgement.scores_of(outcome).positions, routes
    return found


def _near_calls(outcome: Outcome, judgement: Judgement) -> np.ndarray:
    """For each token, whether some router's cut is within reach of noise."""
    near = np.zeros(len(judgement.stage.tokens), bool)
    for layer, routing in outcome.routings.items():
        near |= (routing.margin < REACH * judgement.merit_floors[layer].max(axis=-1, keepdims=True)).any(axis=-1)
    return near
