"""Holds one stage of a dump against its floor, allowing for the routes that a sound engine could have taken."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.diagnosis.engine.simulator import Outcome, Routes, Routings, Stage
from jaxref.diagnosis.floors.judgement import Judgement, Standard, differ, measure
from jaxref.diagnosis.floors.scores import NOTICEABLE
from jaxref.diagnosis.reports.parts import TakenRoute

# These figures are fitted.
CONFIRMING_SAMPLES, BEYOND_DOUBT = 32, 2.0  # a floor of few runs can be half the true one at some position
CLOSE = (0.7, 3.0)  # times the limits: the verdict, or where a fault begins, could turn on the draws
TRIES, ROUNDS = 16, 4
JITTERS = (1.5, 3.0)  # times a merit's floor, by turns
REACH = 12.0  # times the merits' floor: no jitter crosses a wider margin
BETTER = 0.8  # a route is adopted if it scores this share of the one before
CROWDED = 0.25  # if rounding reroutes this share of the tokens, their routes cannot be found one by one

Call = tuple[int, int, tuple[int, ...]]  # a layer, a position, and the experts taken there


def judge(standard: Standard, stage: Stage) -> Judgement:
    return with_likely_routes(stage, next(measure(standard, [stage])))


def with_likely_routes(stage: Stage, judgement: Judgement) -> Judgement:
    """A first judgement of `stage`, once the routes that fit have been looked for."""

    def searched(before: Judgement) -> Judgement:
        routes = _search_by_position(before)
        return before if routes is None else next(measure(before.standard.with_routes(routes), [stage]))

    if judgement.rerouted < CROWDED:
        return searched(judgement)
    # In one block each token's route shows in that token's output alone, so a search succeeds even in a crowd.
    if len(judgement.merit_floors) <= 2 and not (judgement := searched(judgement)).faulty:
        return judgement
    judgement = next(measure(replace(judgement.standard, routes_free=True), [stage]))
    return searched(judgement) if judgement.faulty else judgement


def confirmed(stage: Stage, judgement: Judgement) -> Judgement:
    """Where only single positions fail, and narrowly, the same limits are applied to a floor of more runs.

    A floor from float32 has other random draws than one from float64, so it does not decide a close case.
    """
    standard, is_close = judgement.standard, CLOSE[0] < judgement.scores.excess < CLOSE[1]
    if is_close and standard.simulator.is_rough(stage, *standard.noisy_trials({}, 1, rough=standard.rough)):
        judgement = next(measure(replace(standard, rough=False), [stage]))
    failed = {test for test, share in judgement.scores.shares.items() if share > 1}
    if failed != {"position"} or judgement.scores.excess > BEYOND_DOUBT:
        return judgement
    return next(measure(judgement.standard, [stage], CONFIRMING_SAMPLES))


def jitter(merit_floors: dict[int, np.ndarray], seed: Any, spread: Any = JITTERS[0]) -> dict[int, np.ndarray]:
    """For the routers' merits: so many times their floors."""
    random = np.random.default_rng(seed)
    return {layer: spread * floor * random.normal(size=floor.shape) for layer, floor in merit_floors.items()}


def forced(judgement: Judgement, routes: Routes, *calls: Call) -> dict[int, np.ndarray]:
    """A copy of `routes` that has every router, with these calls made."""
    routings = judgement.exact.routings.items()
    copies = {layer: np.array(routes.get(layer, np.full_like(own.routes, -1))) for layer, own in routings}
    for layer, position, experts in calls:
        copies[layer][position] = experts
    return copies


def near_calls(judgement: Judgement, held: Routes) -> list[Call]:
    """Those that rounding could have made instead of the `held` routes, the lowest layer's and the likeliest first."""
    calls = Counter[Call]()
    jitters = (jitter(judgement.merit_floors, seed, JITTERS[seed % len(JITTERS)]) for seed in range(2 * TRIES))
    for jittered in judgement.run_all({"routes": held, "jitter": each} for each in jitters):
        calls.update((each.layer, each.position, each.expected) for each in taken_routes(jittered.routings))
    return sorted(calls, key=lambda call: (call[0], -calls[call]))


def _search_by_position(judgement: Judgement) -> Routes | None:
    """Jitters the routers at the positions that fit badly, and keeps what fits better. None if nothing does."""
    outcome, scores, found = judgement.exact, judgement.scores.positions, None
    routes, random = forced(judgement, judgement.standard.trial.routes), np.random.default_rng(0)
    unseen = np.zeros(judgement.stage.first_position)
    draws: Iterator[dict[int, np.ndarray]] = (jitter(judgement.merit_floors, random, 1.0) for _ in itertools.count())
    for _ in range(ROUNDS):
        best = np.concatenate([unseen, scores])
        suspects = (best > NOTICEABLE) & _within_reach(outcome, judgement)
        best, adopted = best * BETTER, np.zeros(len(best), bool)
        freed = {layer: np.where(suspects[:, None], -1, held) for layer, held in routes.items()}
        # A streamed model runs the tries ahead. Only those that are looked at use up a draw, as in any other.
        draws, ahead = itertools.tee(draws)
        tries = judgement.run_all(_tries(ahead, freed, suspects))
        for _ in range(TRIES):
            if not (suspects & ~(adopted & (best < NOTICEABLE))).any():
                break
            tried, _ = next(tries), next(draws)
            fit = np.concatenate([unseen, judgement.scores_of(tried).positions])
            changed = [differ(each.routes, outcome.routings[layer].routes) for layer, each in tried.routings.items()]
            better = suspects & (fit < best) & np.any(changed, axis=0)
            best[better], adopted = fit[better], adopted | better
            for layer, routing in tried.routings.items():
                routes[layer][better] = routing.routes[better]
        if not adopted.any():
            break
        outcome = judgement.run(routes=routes)
        scores, found = judgement.scores_of(outcome).positions, routes
    return found


def _tries(draws: Iterator[dict[int, np.ndarray]], routes: Routes, suspects: np.ndarray) -> Iterator[dict[str, Any]]:
    for attempt, draw in enumerate(itertools.islice(draws, TRIES)):
        spread = JITTERS[attempt % len(JITTERS)] * suspects[:, None]
        yield {"routes": routes, "jitter": {layer: spread * each for layer, each in draw.items()}}


def _within_reach(outcome: Outcome, judgement: Judgement) -> np.ndarray:
    """For each token, whether some router's cut is within reach of noise."""
    near = np.zeros(len(judgement.stage.tokens), bool)
    for layer, routing in outcome.routings.items():
        near |= (routing.margin < REACH * judgement.merit_floors[layer].max(axis=-1, keepdims=True)).any(axis=-1)
    return near


def taken_routes(routings: Routings) -> Iterator[TakenRoute]:
    for layer, routing in routings.items():
        for position in np.flatnonzero(differ(routing.routes, routing.preferred)):
            expected, taken = (tuple(sorted(each[position].tolist())) for each in (routing.preferred, routing.routes))
            yield TakenRoute(layer, int(position), float(routing.margin[position].min()), expected, taken)
