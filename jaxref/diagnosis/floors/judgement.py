"""Measures the floors of stages that one run gives together, and scores the engine's values against them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxref.diagnosis.dumps.values import Values, joined_rows, row_tiles
from jaxref.diagnosis.engine.simulator import Outcome, Routes, Routings, Run, Simulator, Stage, Trial
from jaxref.diagnosis.floors.scores import Floor, Scores, Sums, difference, sums_of
from jaxref.diagnosis.numpy_or_jax import numpy_or_jax, placed, taken
from jaxref.diagnosis.precisions import Profile
from jaxref.hooks.modes import EXACT
from jaxref.running.programs import Flow

SAMPLES = 8
KEPT_ELEMENTS, FEWEST_KEPT_CHANNELS = 1 << 21, 1024  # of logits, for the searches that follow a verdict


@dataclass(frozen=True)
class Standard:
    """What an engine's values are held to: one exact run, and the floor that noisy runs make around it."""

    simulator: Simulator
    profile: Profile
    peers: int = 1  # how many arrays are judged, any of which could be worst
    trial: Trial = field(default_factory=Trial)  # of the exact run, with the routes that were adopted
    routes_free: bool = False  # whether the floor includes what other routes would do
    rough: bool = True  # whether the noisy runs of `measure` may be in float32

    def noisy_trials(self, held: Routes, samples: int, *, rough: bool = False) -> list[Trial]:
        """They take the `held` routes, unless routes are free."""
        routes = self.trial.routes if self.routes_free else held
        noisy = replace(self.trial, routes=routes, profile=self.profile, rough=rough)
        return [replace(noisy, seed=1 + run) for run in range(samples)]

    def with_routes(self, routes: Routes) -> "Standard":
        return replace(self, trial=replace(self.trial, routes={**self.trial.routes, **routes}))

    def afresh(self, **changes: Any) -> "Standard":
        """Without what has been learned of the routes."""
        return replace(Standard(self.simulator, self.profile, self.peers), **changes)


@dataclass(frozen=True)
class Judgement:
    """`scores` are of the whole output. Of many logits, `stage`, `exact` and `floor` keep only a sample of channels."""

    stage: Stage
    standard: Standard
    exact: Outcome
    floor: np.ndarray
    merit_floors: dict[int, np.ndarray]
    rerouted: float  # the share of tokens for which noise would choose another expert in some layer
    scores: Scores
    floor_sizes: np.ndarray  # the root mean square of each row of the floor
    added_sizes: np.ndarray | None  # and of what a block adds to the stream
    finite: bool  # whether the model's own output is
    flows: Sequence[Flow] = ()  # of the exact run

    @property
    def faulty(self) -> bool:
        return self.scores.excess > 1

    def run(self, **changes: Any) -> Outcome:
        """The exact run again, with these changes to its trial."""
        return self.standard.simulator.run(self.stage, replace(self.standard.trial, **changes))

    def run_all(self, changes: Iterable[dict[str, Any]]) -> Iterator[Outcome]:
        return self.standard.simulator.run_all(self.stage, (replace(self.standard.trial, **each) for each in changes))

    def error(self, outcome: Outcome) -> np.ndarray:
        return difference(self.stage.output.array, outcome.values, self.stage.output)

    def scores_of(self, outcome: Outcome) -> Scores:
        return Scores.of(self.error(outcome), self.floor, self.stage.output, self.scores.peers)

    def without_arrays(self) -> "Judgement":
        """All that a report needs of a stage that passed."""
        return replace(self, exact=replace(self.exact, values=np.empty(0)), floor=np.empty(0), flows=())


class _Tally:
    """Some rows of one stage, to which noisy runs are added."""

    def __init__(self, given: Values, exact: Any) -> None:
        self.given, self.exact = placed(given), exact
        self._floor = Floor(replace(self.given, array=_plausible(exact, self.given.array)))

    def add(self, noisy: Any) -> None:
        self._floor.add(difference(noisy, self.exact, self.given))

    def result(self) -> tuple[Sums, Any]:
        floor = self._floor.measured()
        sums = sums_of(difference(self.given.array, self.exact, self.given), floor, self.given)
        return Sums(*map(np.asarray, sums)), floor


@numpy_or_jax
def _plausible(xp: Any, exact: Any, given: Any) -> Any:
    """Storing loses a share of each value, but a wild value must not widen its own floor."""
    most = 2 * xp.maximum(exact.max(axis=1, keepdims=True), -exact.min(axis=1, keepdims=True)).astype(given.dtype)
    return given.clip(-most, most)


def measure(standard: Standard, stages: Sequence[Stage], samples: int = SAMPLES) -> Iterator[Judgement]:
    """The last of the `stages` passes through the others."""
    simulator, profile = standard.simulator, standard.profile
    (exact, noisy_runs), runs = _started(standard, stages, samples), list[Run]()
    tallies = [_Tally(each.output.rows(), simulator.read(exact, each)) for each in stages if each.end != "logits"]
    for noisy in noisy_runs:
        for stage, tally in zip(stages, tallies, strict=False):
            tally.add(simulator.read(noisy, stage))
        noisy.finished.captured.clear()
        runs.append(noisy)

    merit_floors, moved = merit_floors_of(exact.routings, [each.routings for each in runs]), {}
    for layer, own in exact.routings.items():
        moved[layer] = np.array([differ(each.routings[layer].preferred, own.preferred) for each in runs])
    for stage in stages:
        parts = _logit_tallies(simulator, stage, exact, runs) if stage.end == "logits" else iter([tallies.pop(0)])
        kept, sums, values, floor = _gathered(stage, parts)
        layers = [layer for layer in exact.routings if layer in stage.layers]
        has_input = stage.end == "stream" and stage.input and stage.input.array.shape == values.shape
        # llama.cpp rounds what its projections read, and a head that attends to one token hands that error to all.
        quantised = profile.roundings != EXACT or (profile.precision.is_llama_cpp and stage.end == "site")
        yield Judgement(
            stage=kept,
            standard=standard,
            exact=Outcome(values, {layer: exact.routings[layer] for layer in layers}),
            floor=floor,
            merit_floors={layer: merit_floors[layer] for layer in layers},
            rerouted=float(np.any([moved[layer] for layer in layers], axis=0).mean()),
            scores=Scores.gathered(sums, standard.peers, stage.output.contexts, quantised),
            floor_sizes=row_sizes(floor, kept.output.known),
            added_sizes=row_sizes(values - stage.input.array) if has_input and stage.input else None,
            finite=bool(np.isfinite(values).all() and np.isfinite(floor).all()),
            flows=exact.flows[: len(stage.layers) + 1],
        )


def merit_floors_of(exact: Routings, noisy: Sequence[Routings]) -> dict[int, np.ndarray]:
    return {
        layer: np.sqrt(np.mean([(each[layer].merit - own.merit) ** 2 for each in noisy], axis=0))
        for layer, own in exact.items()
    }


def _started(standard: Standard, stages: Sequence[Stage], samples: int) -> tuple[Run, Iterator[Run]]:
    """The exact run and the noisy ones. They go together, unless the noisy ones must take its routes."""
    simulator, stage, trial = standard.simulator, stages[-1], replace(standard.trial, keeps_flows=True)
    if simulator.spec.routers and not standard.routes_free:
        exact = simulator.start(stage, trial)
        trials = standard.noisy_trials(_held_routes(exact, stages), samples, rough=standard.rough)
        return exact, simulator.start_all(stage, trials)
    runs = simulator.start_all(stage, [trial, *standard.noisy_trials({}, samples, rough=standard.rough)])
    return next(runs), runs


def _held_routes(exact: Run, stages: Sequence[Stage]) -> dict[int, np.ndarray]:
    """No search can find the route of a token of which nothing was dumped, so noise may move it."""
    seen = np.zeros(len(stages[-1].tokens), bool)
    for stage in stages if exact.routings else ():
        seen[stage.first_position :] |= stage.output.counts() > 0
    return {layer: np.where(seen[:, None], routing.routes, -1) for layer, routing in exact.routings.items()}


def _logit_tallies(simulator: Simulator, stage: Stage, exact: Run, runs: Sequence[Run]) -> Iterator[_Tally]:
    """Only a few rows of logits exist at once. The runs keep the streams that give them."""
    for tile in row_tiles(len(stage.output.array), simulator.spec.vocab):
        logits = simulator.read_all([exact, *runs], stage, *tile)
        tally = _Tally(stage.output.rows(*tile), next(logits))
        for _ in runs:
            tally.add(next(logits))
        yield tally
        del tally, logits


def _gathered(stage: Stage, tallies: Iterator[_Tally]) -> tuple[Stage, list[Sums], np.ndarray, np.ndarray]:
    """The stage as it is kept, the sums of all of it, and the exact values and floor of what is kept."""
    columns, output = sampled_columns(stage), stage.output
    sums, values, floors, done = [], [], [], 0
    for tally in tallies:
        own, floor = tally.result()
        picked = None if columns is None else columns[done : done + len(floor)]
        sums.append(own)
        values.append(np.asarray(tally.exact if picked is None else taken(tally.exact, picked)))
        floors.append(np.asarray(floor if picked is None else taken(floor, picked)))
        done += len(floor)
        del tally, floor
    kept = replace(stage, output=output.rows() if columns is None else output.at(columns))
    return kept, sums, joined_rows(values), joined_rows(floors)


def sampled_columns(stage: Stage) -> np.ndarray | None:
    """None if the whole output is small enough to keep."""
    rows, channels = stage.output.array.shape
    width = max(KEPT_ELEMENTS // rows, FEWEST_KEPT_CHANNELS)
    return stage.output.sample(width) if stage.end == "logits" and channels > width else None


def thinned(stage: Stage) -> Stage:
    columns = sampled_columns(stage)
    return replace(stage, output=stage.output.rows() if columns is None else stage.output.at(columns))


def row_sizes(rows: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
    """Root mean squares."""
    counted = rows if known is None else np.where(known, rows, 0)
    totals = np.einsum("rc,rc->r", counted, counted, dtype=np.float64)
    return np.sqrt(totals / (rows.shape[1] if known is None else known.sum(axis=1).clip(1)))


def routes_of(routings: Routings) -> Routes:
    return {layer: routing.routes for layer, routing in routings.items()}


def differ(routes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each token, whether two routings choose different experts."""
    return (np.sort(routes, axis=-1) != np.sort(others, axis=-1)).any(axis=-1)
