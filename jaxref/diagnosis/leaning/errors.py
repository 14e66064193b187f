"""An engine's errors in any number of arrays as one vector, in units in which rounding errs alike everywhere."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxref.diagnosis.dumps.values import joined_rows, row_tiles
from jaxref.diagnosis.engine.simulator import Run, Simulator, Stage, Trial
from jaxref.diagnosis.engine.slopes import Slopes, slopes
from jaxref.diagnosis.floors.scores import LARGEST, TINY
from jaxref.running.programs import Flow

TYPICAL_TERMS = 4  # of typical size, which join a row's own when its size is estimated
REWEIGHINGS = 3
AT_THE_FLOOR = 0.3  # an error of fewer times the floor counts for so much less, since a finer engine may lean freely

Arrays = list[np.ndarray]  # one for each view


@dataclass(frozen=True)
class View:
    """One array of the engine's. A stage's output is the part of it that is kept."""

    stage: Stage
    error: np.ndarray
    floor: np.ndarray

    def evened(self, rows: np.ndarray) -> np.ndarray:
        return self._unshifted(np.nan_to_num(rows * self.scale).clip(-LARGEST, LARGEST).astype(np.float32))

    def probe(self, rows: np.ndarray) -> np.ndarray:
        """The transpose of `evened`."""
        return self._unshifted(rows) * self.scale

    @property
    def scale(self) -> np.ndarray:
        known = self.stage.output.known
        return (np.float32(1) if known is None else known) / self.floor.astype(np.float32)

    def _unshifted(self, rows: np.ndarray) -> np.ndarray:
        """A shift of a whole row of logits changes nothing, and can be most of its error."""
        if self.stage.end != "logits":
            return rows
        shift = self.scale * (self.stage.output.counts() > 1)[:, None]
        shift /= shift.max(axis=1, keepdims=True) + TINY
        shift /= np.linalg.norm(shift, axis=1, keepdims=True) + TINY
        return rows - shift * np.einsum("...rc,rc->...r", rows, shift)[..., None]


@dataclass(frozen=True)
class Batch:
    """The views that one run gives."""

    stage: Stage
    trial: Trial  # of the exact run
    views: Sequence[View]
    flows: Sequence[Flow] = ()


class EvenErrors:
    """The rows of the `vector` are about equal in size, so that none rules. Those of one site have length 1."""

    def __init__(self, simulator: Simulator, batches: Sequence[Batch], over_floor: dict[str | None, float]) -> None:
        self.simulator, self._batches, self._over_floor = simulator, batches, over_floor
        self._views = [view for batch in batches for view in batch.views]
        self._ends = np.cumsum([view.error.size for view in self._views])
        self._exact: Arrays = []  # made with the first runs that need it
        self.places = batches[0].stage.places
        sizes = (sum(view.stage.output.counts().sum() for view in self._of(site)) for site in over_floor)
        self.elements = int(max(sizes))  # of the largest site
        evened = [view.evened(view.error) for view in self._views]
        self._weights = self._weights_of(evened)
        self.vector = _joined(evened, self._weights)

    def changes(self, trials: Iterable[dict[str, Any]]) -> Iterator[np.ndarray]:
        """The effects of these changes to the exact trial, each weighted as the engine's error is."""
        return (_joined(evened, self._weights) for evened in self._evened(trials))

    def as_errors(self, trials: Iterable[dict[str, Any]]) -> Iterator[np.ndarray]:
        """The same, but as if each run had been the engine."""
        return (_joined(evened, self._weights_of(evened)) for evened in self._evened(trials))

    def _evened(self, trials: Iterable[dict[str, Any]]) -> Iterator[Arrays]:
        runs = self._run_all([{}] * (not self._exact) + list(trials))
        self._exact = self._exact or next(runs)
        for arrays in runs:
            yield [view.evened(one - other) for view, one, other in zip(self._views, arrays, self._exact, strict=True)]

    def _run_all(self, changes: Sequence[dict[str, Any]]) -> Iterator[Arrays]:
        simulator = self.simulator

        def of(batch: Batch) -> Iterator[Arrays]:
            for run in simulator.start_all(batch.stage, (replace(batch.trial, **each) for each in changes)):
                yield [self._read(run, view.stage) for view in batch.views]

        if len(self._batches) == 1:
            return of(self._batches[0])
        found = [list(of(batch)) for batch in self._batches]
        return ([array for each in arrays for array in each] for arrays in zip(*found, strict=True))

    def share_along(self, effect: np.ndarray, vector: np.ndarray) -> float:
        """Weights from the whole error slight the rows in which a fault shows, so these come from the rest."""
        share = float(effect @ vector)
        for _ in range(REWEIGHINGS):
            squares = [np.square(each) for each in self._weights_of(self._apart(vector - np.float32(share) * effect))]
            weighted = _joined(self._apart(effect), squares).astype(np.float64)
            share = float(weighted @ vector / norm) if (norm := weighted @ effect) > 0 else share
        return share

    def by_row(self, vector: np.ndarray) -> np.ndarray:
        return np.concatenate([rows.sum(axis=-1) for rows in self._apart(vector)])

    def stage_with_most(self, vector: np.ndarray) -> Stage:
        return self._views[int(np.argmax([abs(rows.sum()) for rows in self._apart(vector)]))].stage

    def slopes(self, vectors: np.ndarray) -> Iterator[Slopes]:
        """Of a stack of vectors."""
        rows = zip(self._views, self._apart(vectors), self._weights, strict=True)
        probes = iter([view.probe(each * weights) for view, each, weights in rows])
        for batch in self._batches:
            own = {view.stage.site: (view.stage, next(probes)) for view in batch.views}
            yield from slopes(self.simulator, batch.stage, batch.trial, own, batch.flows)

    def _read(self, run: Run, stage: Stage) -> np.ndarray:
        tiles = row_tiles(len(stage.output.array), self.simulator.spec.vocab if stage.end == "logits" else 1)
        return joined_rows([np.asarray(self.simulator.read(run, stage, *tile), np.float64) for tile in tiles])

    def _of(self, site: str | None) -> list[View]:
        return [view for view in self._views if view.stage.site == site]

    def _apart(self, vectors: np.ndarray) -> Arrays:
        parts = zip(self._views, np.split(vectors, self._ends[:-1], axis=-1), strict=True)
        return [part.reshape(*vectors.shape[:-1], *view.error.shape) for view, part in parts]

    def _weights_of(self, evened: Arrays) -> Arrays:
        weights: dict[int, np.ndarray] = {}
        for site, over_floor in self._over_floor.items():
            own = [at for at, view in enumerate(self._views) if view.stage.site == site]
            squares = np.concatenate([np.square(evened[at], dtype=np.float64).sum(axis=1) for at in own])
            counts = np.concatenate([self._views[at].stage.output.counts() for at in own])
            typical = np.median((squares / counts.clip(1))[counts > 0])
            inverses = (counts + TYPICAL_TERMS) / (squares + TYPICAL_TERMS * typical + TINY) * (squares > 0)
            found = np.sqrt(inverses / (inverses @ squares + TINY)) * min(1.0, over_floor / AT_THE_FLOOR)
            parts = np.split(found.astype(np.float32)[:, None], np.cumsum([len(evened[at]) for at in own])[:-1])
            weights.update(zip(own, parts, strict=True))
        return [weights[at] for at in range(len(evened))]


def _joined(arrays: Arrays, weights: Arrays) -> np.ndarray:
    return np.concatenate([(rows * each).ravel() for rows, each in zip(arrays, weights, strict=True)])
