"""The exact values, floors and limits of a golden file.

`check` looks for the routes that an engine took at near ties, which a fixed file cannot do. So its text avoids them,
and where one is left, the limits allow for what the other route would do.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxref.diagnosis.dumps.values import Values, contexts_of
from jaxref.diagnosis.dumps.writing import SAFETENSORS, stated, write_arrays
from jaxref.diagnosis.engine.simulator import OnRun, Run, Simulator, Stage, Trial
from jaxref.diagnosis.features import not_exercised_by
from jaxref.diagnosis.floors.judgement import SAMPLES, Standard, merit_floors_of, routes_of, row_sizes
from jaxref.diagnosis.floors.routes import CONFIRMING_SAMPLES, jitter
from jaxref.diagnosis.floors.scores import Floor, Scores, difference
from jaxref.diagnosis.golden.prompts import clear_of_ties, length_for, random_ids
from jaxref.diagnosis.precisions import Profile
from jaxref.errors import CheckpointError, InputError
from jaxref.kernels.precision import in_x64
from jaxref.running.executor import Executor

GOLDEN_VERSION = 1
MOST_VALUES = 1 << 27  # of the logits and the layers. With their floors, that is a file of 2 GiB
CLEAR = 5.0  # times its rounding error, by which a router should win
REROUTED = 1.5  # a limit is at least this many times the worst score that other routes gave


@dataclass(frozen=True)
class Golden:
    arrays: dict[str, np.ndarray]
    not_exercised: tuple[str, ...]
    smallest_fault: float  # the root mean square change in the logits that fails at most positions
    near_ties: int  # positions whose limit allows for other routes

    def write(self, path: Path, profile: Profile, changes: Mapping[str, Any]) -> None:
        metadata = {"format": "jaxref golden", "format_version": GOLDEN_VERSION, "precision": profile.precision}
        metadata |= vars(profile.roundings) | {"not_exercised": ",".join(self.not_exercised)}
        write_arrays(path, SAFETENSORS, self.arrays, metadata | stated(changes))


@in_x64
def golden_of(
    executor: Executor,
    profile: Profile,
    *,
    layers: bool = False,
    length: int | None = None,
    bos: int | None = None,
    seed: int = 0,
    on_run: OnRun = lambda share: None,
) -> Golden:
    spec, time = executor.spec, length_for(executor.spec, length)
    if (size := time * (spec.vocab + layers * spec.layers * spec.width * spec.streams)) > MOST_VALUES:
        raise InputError(
            f"{time:,} tokens would give {size:,} values, and the limit is {MOST_VALUES:,}: give a shorter --length, "
            "or make a twin with `jaxref tiny`"
        )
    standard = Standard(Simulator(executor, time), profile, 1 + layers * spec.layers)
    standard.simulator.on_run = on_run
    tokens = random_ids(spec, time, bos, seed)
    if spec.routers:
        margins = _Runs(standard, tokens, layers).clear_margins()
        tokens = clear_of_ties(executor, tokens, margins, int(bos is not None), seed)

    runs = _Runs(standard, tokens, layers)
    floors, merit_floors = runs.floors()
    usual = np.array([scores.position_limits for scores in runs.scores(runs.exact, floors)])
    limits = np.maximum(usual, REROUTED * runs.worst_rerouted(floors, merit_floors))
    logits, *streams = (each.array for each in runs.values)
    if (smallest := float(np.median(limits[0] * row_sizes(floors[0])))) > np.median(logits.std(axis=1)):
        raise InputError(
            "rounding could move these logits by more than they vary, so a wrong engine would pass: use a finer "
            "precision or fewer layers, or give `jaxref check` a dump with layers"
        )
    arrays = {"logits": logits, "floor": floors[0], "limit": limits[0]}
    if layers:
        arrays |= {"layers": np.stack(streams), "layers_floor": np.stack(floors[1:]), "layers_limit": limits[1:]}
    arrays = {"tokens": tokens} | {name: array.astype(np.float64, copy=False) for name, array in arrays.items()}
    return Golden(arrays, not_exercised_by(spec, time, runs.routes), smallest, int((limits[0] > usual[0]).sum()))


class _Runs:
    """The whole model on some tokens. Its outputs are the logits, and then any layers."""

    def __init__(self, standard: Standard, tokens: np.ndarray, layers: bool) -> None:
        self._standard, spec = standard, standard.simulator.spec
        blank = Values(np.broadcast_to(np.float32(0), (len(tokens), spec.vocab)))
        self._stage = Stage(tokens, range(spec.layers), "logits", blank, residuals=layers)
        self.exact = standard.simulator.start(self._stage, Trial())
        self.routes, contexts = routes_of(self.exact.routings), contexts_of(tokens)
        self.values = [Values(each, standard.profile.unit, contexts=contexts) for each in self._outputs(self.exact)]
        if not all(np.isfinite(each.array).all() for each in self.values):
            raise CheckpointError("the model's own output is not finite, so it makes no golden file")

    def _outputs(self, run: Run) -> list[np.ndarray]:
        streams = (np.asarray(each)[0, : len(self._stage.tokens)] for each in run.finished.residuals)
        return [np.asarray(self._standard.simulator.read(run, self._stage)), *streams]

    def _errors(self, run: Run) -> list[np.ndarray]:
        return [difference(found, own.array, own) for found, own in zip(self._outputs(run), self.values, strict=True)]

    def _noisy(self, samples: int) -> Iterator[Run]:
        return self._standard.simulator.start_all(self._stage, self._standard.noisy_trials(self.routes, samples))

    def clear_margins(self) -> dict[int, np.ndarray]:
        """For each cut of each router, a margin that rounding hardly ever undoes."""
        noisy = [run.routings for run in self._noisy(SAMPLES)]
        return {
            layer: CLEAR * np.sqrt(np.mean([(each[layer].margin - own.margin) ** 2 for each in noisy], axis=(0, 1)))
            for layer, own in self.exact.routings.items()
        }

    def floors(self) -> tuple[list[np.ndarray], dict[int, np.ndarray]]:
        """Of the outputs, and of the routers' merits."""
        floors, noisy = [Floor(each) for each in self.values], []
        for run in self._noisy(CONFIRMING_SAMPLES):
            noisy.append(run.routings)
            for floor, error in zip(floors, self._errors(run), strict=True):
                floor.add(error)
        return [floor.measured() for floor in floors], merit_floors_of(self.exact.routings, noisy)

    def scores(self, run: Run, floors: list[np.ndarray]) -> list[Scores]:
        return [
            Scores.of(*each, self._standard.peers) for each in zip(self._errors(run), floors, self.values, strict=True)
        ]

    def worst_rerouted(self, floors: list[np.ndarray], merit_floors: dict[int, np.ndarray]) -> np.ndarray:
        """[outputs, time]: the worst scores of noisy runs whose routers are free, and err more than an engine's."""
        worst = np.zeros((len(floors), len(self._stage.tokens)))
        trials = self._standard.noisy_trials({}, CONFIRMING_SAMPLES if merit_floors else 0)
        trials = [replace(trial, jitter=jitter(merit_floors, trial.seed)) for trial in trials]
        for run in self._standard.simulator.start_all(self._stage, trials):
            worst = np.maximum(worst, [scores.positions for scores in self.scores(run, floors)])
        return worst
