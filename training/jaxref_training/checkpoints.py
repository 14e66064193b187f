"""What a bake has learnt so far, saved with orbax. Arrays go through the host, so any number of devices can resume."""

import contextlib
import errno
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as orbax

from jaxref.boundary.writing import writing
from jaxref.errors import CheckpointError
from jaxref.running.allocator import release_free_pages
from jaxref_training.folder import CHECKPOINTS, BakeFolder, digest_of, hashes_of, sync
from jaxref_training.methods import Trained
from jaxref_training.step import Training

NAME = re.compile(r"step-(\d+)(-pruned)?")
ARRAYS, HISTORY, DIGESTS = "arrays", "history.json", "digests.json"
OVERHEAD_BYTES = 4096  # for each array, at most
OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Score(NamedTuple):
    """The held-out loss after `step` steps of a phase."""

    step: int
    loss: float
    masked: float
    stderr: float | None = None  # of the loss, if that is known


@dataclass
class Phase:
    """`best` holds the trained values of the `chosen` score. It is empty if that is the score of step 0."""

    scores: list[Score]
    chosen: Score
    best: Trained = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)  # of each step


@dataclass
class History:
    """A checkpoint holds exactly this."""

    phases: dict[str, Phase] = field(default_factory=dict)  # in the order that they began
    training: Training | None = None  # of the last phase, while it has steps to go
    texts: np.ndarray | None = None  # that the base wrote

    @property
    def steps(self) -> int:
        return sum(len(phase.losses) for phase in self.phases.values())


class Checkpoints:
    """A checkpoint gets its name only once it is whole, and the one before it goes only then."""

    def __init__(self, folder: BakeFolder) -> None:
        self._folder, self._path = folder, folder.path / CHECKPOINTS

    def _saved(self) -> list[Path]:
        found = ((NAME.fullmatch(path.name), path) for path in self._path.glob("*"))
        return [path for _, path in sorted((int(named[1]), path) for named, path in found if named)]

    def whereabouts(self) -> str:
        saved = self._saved()
        return f"The last good checkpoint is kept in {saved[-1]}." if saved else "No checkpoint had been saved yet."

    def save(self, record: History) -> None:
        groups = {f"best_{name}": phase.best for name, phase in record.phases.items()}
        if training := record.training:
            groups |= {"trained": training.trained, "mean": training.mean, "square": training.square}
        arrays = {
            f"{group}:{layer}:{name}": values
            for group, trained in jax.device_get(groups).items()
            for layer, of_layer in trained.items()
            for name, values in of_layer.items()
        }
        arrays |= {} if record.texts is None else {"texts": record.texts}
        history = {
            name: {"scores": phase.scores, "chosen": phase.chosen, "losses": phase.losses}
            for name, phase in record.phases.items()
        }
        older = self._saved()
        with writing(f"a checkpoint in {self._path}", self.whereabouts()), self._folder.scratch() as scratch:
            unfinished = scratch / "checkpoint"
            unfinished.mkdir()
            (unfinished / HISTORY).write_text(json.dumps(history))
            _require_room(scratch, sum(values.nbytes + OVERHEAD_BYTES for values in arrays.values()))
            with _checkpointer() as checkpointer, _plainly_named() as links:
                (link := links / unfinished.name).symlink_to(unfinished.absolute())
                checkpointer.save(link / ARRAYS, arrays | {"steps": np.array([record.steps])})
            (unfinished / DIGESTS).write_text(json.dumps(hashes_of(unfinished / ARRAYS, ["."])))
            sync(unfinished)
            self._path.mkdir(exist_ok=True)
            unfinished.rename(self._path / f"step-{record.steps}{'-pruned' * ('prune' in record.phases)}")
            sync(self._path, deep=False)
            for path in older:
                path.rename(scratch / path.name)

    def load(self) -> History:
        if not (saved := self._saved()):
            return History()
        try:
            return _restored(saved[-1])
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise CheckpointError(
                f"the checkpoint {saved[-1]} is damaged ({error}). Remove it to begin again"
            ) from None


def _restored(path: Path) -> History:
    # When one of orbax's reads fails, the others outlive its event loop, and print tracebacks that nothing can catch.
    for name, digest in dict(json.loads((path / DIGESTS).read_text())).items():
        if digest_of(path / ARRAYS / name) != digest:
            raise ValueError(f"{name} has changed since it was written")
    with _checkpointer() as checkpointer, _plainly_named() as links:
        # Where orbax took the path for a pattern, it left its one process's arrays unmerged, and these stand in.
        entries = [*(path / ARRAYS).glob("ocdbt.process_0/*"), *(path / ARRAYS).iterdir()]
        for name, entry in {entry.name: entry for entry in entries}.items():
            (links / name).symlink_to(entry.absolute())
        arrays = checkpointer.restore(links)
    (steps,), record = arrays.pop("steps"), History(texts=arrays.pop("texts", None))
    groups: dict[str, Trained] = {}
    for key, values in arrays.items():
        group, layer, name = key.split(":")
        groups.setdefault(group, {}).setdefault(int(layer), {})[name] = values
    for name, saved in json.loads((path / HISTORY).read_text()).items():
        scores, best = [Score(*score) for score in saved["scores"]], groups.get(f"best_{name}", {})
        record.phases[name] = phase = Phase(scores, Score(*saved["chosen"]), best, saved["losses"])
    if record.steps != steps:
        raise ValueError(f"its arrays are from step {steps}, and its history from step {record.steps}")
    if "trained" in groups:
        step = jnp.int32(len(phase.losses))
        record.training = Training(step, groups["trained"], groups["mean"], groups["square"])
    return record


def _require_room(folder: Path, size: int) -> None:
    """When the disk fills under orbax, its abandoned writes print tracebacks that nothing can catch."""
    if hasattr(os, "posix_fallocate"):  # unlike the free space, it knows of quotas
        with tempfile.TemporaryFile(dir=folder) as trial:
            try:
                os.posix_fallocate(trial.fileno(), 0, size)
            except OSError as error:
                if error.errno in OUT_OF_ROOM:
                    raise
    elif shutil.disk_usage(folder).free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextlib.contextmanager
def _plainly_named() -> Iterator[Path]:
    """A folder for links, since orbax takes a path for a pattern, and misreads some other characters in it too."""
    is_plain = re.fullmatch(r"[\w/-]+", tempfile.gettempdir(), re.ASCII)
    with tempfile.TemporaryDirectory(prefix="jaxref-", dir=None if is_plain else "/tmp") as folder:
        yield Path(folder)


@contextlib.contextmanager
def _checkpointer() -> Iterator[orbax.PyTreeCheckpointer]:
    """Its failures are one short OSError, in place of tensorstore's page of context and orbax's log of it."""
    logger = logging.getLogger("absl")
    disabled, logger.disabled = logger.disabled, True
    try:
        with orbax.PyTreeCheckpointer() as checkpointer:
            yield checkpointer
    except Exception as error:  # orbax wraps some in a bare Exception
        text = f"{error} {error.__cause__ or ''}"
        known = (reason for reason in map(os.strerror, OUT_OF_ROOM) if reason in text)
        raise OSError(next(known, text.partition("\n")[0][:200].strip())) from None
    finally:
        logger.disabled = disabled
        release_free_pages()  # or each save leaves its buffers in the heaps of orbax's threads
