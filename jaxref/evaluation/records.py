"""The folder of `eval` or `generate`: what was asked, a line for each document, its progress, and a summary.

Records are appended first. `progress.json` is then replaced whole, and says how many bytes of them count, so a run that
is killed at any point leaves a folder that agrees with itself.
"""

import contextlib
import dataclasses
import datetime
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxref import migrations
from jaxref.boundary.writing import as_json, atomically, locked, writing
from jaxref.corpus.encoder import Encoder
from jaxref.corpus.windows import Window
from jaxref.errors import InputError
from jaxref.evaluation import hosts
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.opening import spec_at
from jaxref.loading.skill import Fingerprint
from jaxref.running.options import Options
from jaxref.running.provenance import asks_of
from jaxref.spec import identity

RUN, PROGRESS, SUMMARY = "run.json", "progress.json", "summary.json"
DOCUMENTS, TOKENS, GENERATIONS = "documents.jsonl", "tokens.jsonl", "generations.jsonl"
FILES = RUN, DOCUMENTS, TOKENS, GENERATIONS, PROGRESS, SUMMARY
SIZE_KEYS = {name: name.replace(".jsonl", "_bytes") for name in (DOCUMENTS, TOKENS, GENERATIONS)}
Sums = TypeVar("Sums")


class Kind(NamedTuple):
    """A folder's command, and the version of its format. A `run.json` that names no command is `eval`'s."""

    command: str
    version: int


EVALUATION, GENERATION = Kind("eval", 2), Kind("generate", 1)


class ModelIdentity:
    """Digests by which a folder knows its model, wherever that model's files lie. It reads every weight."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._tensors = checkpoint, Fingerprint.of(checkpoint).sha256

    def settings(self, encoder: Encoder, options: Options) -> dict[str, Any]:
        """LongRope chooses its factors by a declared window. A config's roundings are in neither spec nor weights."""
        spec, tokenizer = self._checkpoint.spec, encoder.optional_tokenizer
        as_asked = any("checkpoint" in mode for mode in vars(options.arithmetic).values())
        return {
            "model": self._digest(identity(spec)),
            "tokenizer": hashlib.sha256(tokenizer.backend.to_str().encode()).hexdigest() if tokenizer else None,
            "declared_window": options.declared if spec.short_context else None,
            "asked_roundings": hashlib.sha256(repr(asks_of(self._checkpoint)).encode()).hexdigest()
            if as_asked
            else None,
        }

    def is_that_of(self, run: Mapping[str, Any]) -> bool:
        """For a run in an earlier format."""
        spec, origin = self._checkpoint.spec, self._checkpoint.origin
        texts = migrations.released_texts(spec, run, origin.changes(), functools.partial(spec_at, origin.location))
        return any(self._digest(text) == run.get("model") for text in texts)

    def _digest(self, spec: str) -> str:
        digest = hashlib.sha256(f"{spec} {self._tensors}".encode())
        for key, term in self._checkpoint.source.low_rank.items():
            digest.update(repr((key, term.up.shape)).encode() + term.down.tobytes() + term.up.tobytes())
        return digest.hexdigest()


class Records:
    def __init__(self, folder: Path, kind: Kind, files: Iterable[str] = ()) -> None:
        self.folder, self._kind = folder.expanduser(), kind
        self._waiting: dict[str, list[Mapping[str, Any]]] = {name: [] for name in files}
        self._counted: dict[str, int] = {}  # files are cut to these sizes at the first save, so a refusal changes none

    def begun(self) -> dict[str, Any]:
        """The settings of a run that is under way here, or nothing."""
        return self._read(RUN) if all(os.path.isfile(self.folder / name) for name in (RUN, PROGRESS)) else {}

    def resume(
        self,
        stack: ExitStack,
        settings: Mapping[str, Any],
        sums_of: Callable[[dict[str, Any]], Sums],
        upgraded: Callable[[Mapping[str, Any]], dict[str, Any]] = dict,
        **kept: Any,
    ) -> Sums | None:
        """What an earlier run with these settings left, if one finished anything. A new run also records `kept`.

        The folder stays locked until `stack` is left.
        """
        stack.enter_context(locked(self.folder, f"another run is writing to {self.folder}"))
        names = {name for name in os.listdir(self.folder) if not name.startswith(".")}
        if names and RUN not in names:
            raise InputError(f"{self.folder} holds other files: give --out a new or empty folder")
        earlier = upgraded(self._read(RUN)) if names else {}
        if PROGRESS not in names:
            # Nothing was scored, so a run that failed on a wrong flag does not spoil the folder.
            if SUMMARY in names:
                raise InputError(f"{self.folder} is damaged: {PROGRESS} is missing")
            self._write(RUN, {"command": self._kind.command, **settings, **kept})
            for name in self._waiting:
                with writing(self.folder / name):
                    (self.folder / name).write_bytes(b"")
            return None
        if changed := [name for name, value in settings.items() if earlier.get(name) != value]:
            raise InputError(
                f"{self.folder} holds a run with other settings or inputs: "
                f"{'; '.join(_difference(name, earlier.get(name), settings[name]) for name in changed)}. "
                "Give --out another folder"
            )
        progress = self._read(PROGRESS)
        try:
            tally = sums_of(progress["tally"])
            sizes = {name: int(progress[SIZE_KEYS[name]]) for name in self._waiting}
        except (KeyError, TypeError, ValueError, AttributeError):
            raise InputError(f"{self.folder / PROGRESS} is damaged") from None
        for name, size in sizes.items():
            if name not in names or (self.folder / name).stat().st_size < size:
                raise InputError(f"{self.folder / name} is missing or cut short")
        self._counted = sizes
        return tally

    def documents(self, count: int) -> list[dict[str, Any]]:
        """What was scored of those that are finished."""
        with open(self.folder / DOCUMENTS, "rb") as file:
            try:
                lines = (json.loads(next(file)) for _ in range(count))
                return [
                    {key: e.get(key) for key in ("label", "bytes", "scored_bytes")}
                    | {key: e[key] for key in ("windows", "tokens", "nll")}
                    for e in lines
                ]
            except (RuntimeError, ValueError, KeyError, TypeError, AttributeError):
                raise InputError(f"{self.folder / DOCUMENTS} is damaged") from None

    def keep(self, file: str, record: Mapping[str, Any]) -> None:
        self._waiting[file].append(record)

    def keep_tokens(self, number: int, id: Any, window: Window, losses: np.ndarray) -> None:
        """A window's tokens with their log-probabilities, if those were asked for."""
        if TOKENS in self._waiting:
            record = {"document": number, "id": id, "choice": window.choice}
            record |= {"positions": (window.places + window.offset).tolist()}
            record |= {"tokens": window.tokens[window.places].tolist(), "log_probs": (-window.kept(losses)).tolist()}
            self._waiting[TOKENS].append(record)

    def save(self, tally: Any) -> None:
        sizes = {}
        for name, waiting in self._waiting.items():
            with writing(self.folder / name), open(self.folder / name, "ab") as file:
                if name in self._counted:
                    file.seek(file.truncate(self._counted.pop(name)))
                if waiting:
                    file.writelines(as_json(record, None).encode() + b"\n" for record in waiting)
                    file.flush()
                    os.fsync(file.fileno())
                sizes[SIZE_KEYS[name]] = file.tell()
            waiting.clear()
        self._write(PROGRESS, sizes | {"tally": dataclasses.asdict(tally)})

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self._write(SUMMARY, summary)

    def _read(self, name: str) -> dict[str, Any]:
        try:
            stored = json.loads((self.folder / name).read_bytes())
            version = stored["format_version"]
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.folder / name} is damaged, or was not written by jaxref") from None
        if name == RUN and (command := stored.get("command", EVALUATION.command)) != self._kind.command:
            raise InputError(f"{self.folder} holds a run of `jaxref {command}`: give --out another folder")
        if version not in range(1, (latest := self._kind.version) + 1):
            raise InputError(f"{self.folder / name} has format {version}, and this jaxref reads up to {latest}")
        return stored

    def _write(self, name: str, content: Mapping[str, Any]) -> None:
        with atomically(self.folder / name) as partial:
            stored = {"format_version": self._kind.version, **content}
            partial.write_text(as_json(stored, None if name == PROGRESS else 2) + "\n")


def begun_on(out: Path | None, kind: Kind, encoder: Encoder) -> dict[str, Any]:
    """The settings of a run that is under way. The chat template is told the date on which that began, or today's."""
    begun, today = hosts.from_first(lambda: (Records(out, kind).begun() if out else {}, str(datetime.date.today())))
    with contextlib.suppress(TypeError, ValueError):
        encoder.today = datetime.date.fromisoformat(begun.get("today", today))
    return begun


def _difference(name: str, earlier: Any, now: Any) -> str:
    if name in ("model", "tokenizer", "inputs", "asked_roundings", "prompt_tokens"):
        return f"not the same {name}"
    return f"{name} was {json.dumps(earlier)}, and is now {json.dumps(now)}"
