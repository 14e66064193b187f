"""Saves and restores a bake's record with orbax. Arrays go through the host, so any number of devices can resume."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as orbax

from jaxref.errors import CheckpointError
from jaxref_training.folder import CHECKPOINTS, BakeFolder, sync, writing
from jaxref_training.methods import Trained
from jaxref_training.record import Phase, Record, Score
from jaxref_training.step import Training

NAME = re.compile(r"step-(\d+)")
ARRAYS, HISTORY = "arrays", "history.json"


class Checkpoints:
    """A checkpoint gets its name only once it is whole, and the one before it goes only then."""

    def __init__(self, folder: BakeFolder) -> None:
        self._folder, self._path = folder, folder.path / CHECKPOINTS

    def _saved(self) -> list[Path]:
        found = {int(named[1]): path for path in self._path.glob("*") if (named := NAME.fullmatch(path.name))}
        return [found[step] for step in sorted(found)]

    def whereabouts(self) -> str:
        saved = self._saved()
        return f"The last good checkpoint is kept in {saved[-1]}." if saved else "No checkpoint had been saved yet."

    def save(self, record: Record) -> None:
        groups = {f"best_{name}": phase.best for name, phase in record.phases.items()}
        if training := record.training:
            groups |= {"trained": training.trained, "mean": training.mean, "square": training.square}
        arrays = {
            f"{group}:{layer}:{name}": values
            for group, trained in jax.device_get(groups).items()
            for layer, of_layer in trained.items()
            for name, values in of_layer.items()
        }
        history = {
            name: {"scores": phase.scores, "chosen": phase.chosen, "losses": phase.losses}
            for name, phase in record.phases.items()
        }
        older = self._saved()
        with writing(f"a checkpoint in {self._path}", self.whereabouts()), self._folder.scratch() as scratch:
            unfinished = scratch / "checkpoint"
            unfinished.mkdir()
            (unfinished / HISTORY).write_text(json.dumps(history))
            try:
                with orbax.PyTreeCheckpointer() as checkpointer:
                    checkpointer.save(unfinished / ARRAYS, arrays | {"steps": np.array([record.steps])})
            except ValueError as error:  # how tensorstore reports a failed write
                raise OSError(_reason(error)) from None
            sync(unfinished)
            self._path.mkdir(exist_ok=True)
            unfinished.rename(self._path / f"step-{record.steps}")
            sync(self._path, deep=False)
            for path in older:
                path.rename(scratch / path.name)

    def load(self) -> Record:
        if not (saved := self._saved()):
            return Record()
        try:
            return _restored(saved[-1])
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise CheckpointError(
                f"the checkpoint {saved[-1]} is damaged ({_reason(error)}). Remove it to begin again"
            ) from None


def _restored(path: Path) -> Record:
    with orbax.PyTreeCheckpointer() as checkpointer:
        arrays = checkpointer.restore(path / ARRAYS)
    (steps,) = arrays.pop("steps")
    groups: dict[str, Trained] = {}
    for key, values in arrays.items():
        group, layer, name = key.split(":")
        groups.setdefault(group, {}).setdefault(int(layer), {})[name] = values
    record = Record()
    for name, saved in json.loads((path / HISTORY).read_text()).items():
        scores, best = [Score(*score) for score in saved["scores"]], groups.get(f"best_{name}", {})
        record.phases[name] = phase = Phase(scores, Score(*saved["chosen"]), best, saved["losses"])
    if record.steps != steps:
        raise ValueError(f"its arrays are from step {steps}, and its history from step {record.steps}")
    if "trained" in groups:
        step = np.array(len(phase.losses), np.int32)
        record.training = Training(step, groups["trained"], groups["mean"], groups["square"])
    return record


def _reason(error: Exception) -> str:
    """The system's own words, out of the page of context that tensorstore puts around them."""
    found = re.search(r"OS error \d+: (?:E[A-Z]+ )?([^\]\[]+)", str(error))
    return found[1] if found else str(error).partition("\n")[0][:200]
