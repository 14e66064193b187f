"""Runs sequences in batches, and gives each one's logits: the exact ones, and those of the noisy runs."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jaxref.diagnosis.dumps.values import Values, row_tiles
from jaxref.diagnosis.engine.simulator import Run, Simulator, Stage
from jaxref.diagnosis.floors.judgement import SAMPLES, Standard
from jaxref.diagnosis.floors.routes import REACH
from jaxref.errors import CheckpointError
from jaxref.hooks.routing import ROUTING
from jaxref.kernels.tiles import bucket

TOKENS_AT_ONCE = 2048
MANY_POSITIONS, FEWER_SAMPLES = 256, 4  # what each position's floor loses, their number makes up for


@dataclass(frozen=True)
class Rows:
    """Some positions, of any of the sequences."""

    sequences: np.ndarray
    positions: np.ndarray
    exact: np.ndarray  # [rows, vocab]
    noisy: list[np.ndarray]
    may_reroute: np.ndarray  # whether noise could give this token, or one before it, to another expert
    experts: dict[int, np.ndarray]  # for each layer with a router, those that float64 gives these tokens to


def rows_of(
    standard: Standard, sequences: Sequence[np.ndarray], positions: Sequence[np.ndarray], samples: int | None = None
) -> Iterator[Rows]:
    """Routers are left free, so that a noisy run is to float64 what an engine is."""
    simulator = standard.simulator
    if samples is None:
        samples = FEWER_SAMPLES if sum(map(len, positions)) >= MANY_POSITIONS else SAMPLES
    trials = [standard.trial, *standard.noisy_trials({}, samples, rough=standard.rough)]
    for batch, stage in stages_of(simulator, sequences, positions):
        runs, (rows, at) = list(simulator.start_all(stage, trials)), stage.rows
        near = _near_ties(runs)
        records = enumerate(runs[0].finished.records)
        routes = {layer: np.asarray(each[ROUTING].routes)[rows, at] for layer, each in records if ROUTING in each}
        for tile in itertools.starmap(slice, row_tiles(len(at), simulator.spec.vocab)):
            exact, *noisy = (
                np.asarray(each, np.float64) for each in simulator.read_all(runs, stage, tile.start, tile.stop)
            )
            if not all(np.isfinite(each).all() for each in (exact, *noisy)):
                raise CheckpointError("the model's own output is not finite on these tokens, so nothing can be judged")
            experts = {layer: np.unique(each[tile]) for layer, each in routes.items()}
            yield Rows(np.array(batch)[rows[tile]], at[tile], exact, noisy, near[rows[tile], at[tile]], experts)


def stages_of(
    simulator: Simulator, sequences: Sequence[np.ndarray], positions: Sequence[np.ndarray]
) -> Iterator[tuple[list[int], Stage]]:
    """Each gives all the logits at the positions of some sequences, and comes with the numbers of those."""
    for batch in _batches([int(each[-1]) + 1 for each in positions]):
        longest, *others = (sequences[number][: positions[number][-1] + 1] for number in batch)
        rows = np.repeat(np.arange(len(batch)), [len(positions[number]) for number in batch])
        picked = rows, np.concatenate([positions[number] for number in batch])
        output = Values(np.broadcast_to(0.0, (len(rows), simulator.spec.vocab)))
        yield batch, Stage(longest, range(simulator.spec.layers), "logits", output, beside=tuple(others), picked=picked)


def _batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """The longest first, with others that are padded to the same length."""
    order = sorted(range(len(lengths)), key=lambda number: -lengths[number])
    for time, group in itertools.groupby(order, key=lambda number: bucket(lengths[number])):
        while batch := list(itertools.islice(group, max(TOKENS_AT_ONCE // time, 1))):
            yield batch


def _near_ties(runs: Sequence[Run]) -> np.ndarray:
    near = np.zeros(runs[0].stream.shape[:2], bool)
    for records in zip(*(run.finished.records for run in runs), strict=True):
        if ROUTING in records[0] and len(runs) > 1:
            exact, *noisy = (jax.tree.map(np.asarray, each[ROUTING]) for each in records)
            floor = np.sqrt(np.mean([(each.merit - exact.merit) ** 2 for each in noisy], axis=0))
            near |= (exact.margin < REACH * floor.max(axis=-1, keepdims=True)).any(axis=-1)
    return np.logical_or.accumulate(near, axis=1)
