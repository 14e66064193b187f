"""A bake's folder. `bake.json` says whose it is, and which files the bake wrote: no other is ever replaced."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jaxref import migrations
from jaxref.boundary.writing import atomically, locked
from jaxref.checkpoint.files import LocalFile, read_json
from jaxref.errors import CheckpointError, InputError, UnsupportedError
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.skill import Fingerprint, described
from jaxref_training.settings import flag

FORMAT, VERSION = "jaxref-bake", 3  # of bake.json and the checkpoints beside it
MANIFEST, CHECKPOINTS, SCRATCH = "bake.json", "checkpoints", ".unfinished"
MODEL, SKILL, ADAPTER, PLOT, REPORT = OUTPUTS = "model", "skill", "adapter", "curves.png", "report.json"
WRITTEN = (*OUTPUTS, MANIFEST, CHECKPOINTS, SCRATCH)


def sync(path: Path, *, deep: bool = True) -> None:
    """A rename can reach the disk before the data does, and some disks only say here that they are full."""
    for each in [*(path.rglob("*") if deep else ()), path]:
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class BakeFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest: dict[str, Any] = {}

    @classmethod
    @contextlib.contextmanager
    def locked(cls, out: str | os.PathLike[str]) -> Iterator["BakeFolder"]:
        if not os.fspath(out):
            raise InputError("--out is empty: name a folder")
        path = Path(os.path.realpath(os.path.expanduser(out)))
        if path.exists() and not path.is_dir():
            raise InputError(f"cannot bake into {out}: it is not a folder")
        with locked(path, f"another bake is running in {out}", out):
            yield cls(path)

    def begun(self) -> dict[str, Any]:
        """The manifest of the bake that was begun here, or nothing."""
        return self._read_manifest() if os.path.isfile(self.path / MANIFEST) else {}

    def claim(
        self,
        checkpoint: Checkpoint,
        base: Fingerprint,
        corpus: str,
        recipe: dict[str, Any],
        reading: dict[str, Any],
        asked_bos: bool | None,
        today: str | None,
    ) -> None:
        """Begins a bake, or checks that the one in the folder is this one. `reading` has BOS and the overrides."""
        if not os.path.lexists(self.path / MANIFEST):
            for name in WRITTEN:
                if os.path.lexists(self.path / name):
                    raise self._foreign(name)
            self._manifest = {"format": FORMAT, "format_version": VERSION, "base": asdict(base), "corpus": corpus}
            self._save_manifest(recipe=recipe, **reading, asked_bos=asked_bos, today=today, written={})
            return
        self._manifest = self._read_manifest()
        began, advice = migrations.bake_settings(self._manifest), "Use another --out"
        stated = migrations.bake_manifest(self._manifest, reading, functools.partial(described, checkpoint))
        for name, now in reading.items():
            if (then := stated[name]) != now:
                change = f"{name} was {json.dumps(then)}, and is now {json.dumps(now)}"
                raise InputError(f"{self.path} holds a bake with other settings: {change}. {advice}")
        if difference := base.difference(Fingerprint(**self._manifest["base"]), checkpoint):
            raise InputError(f"{self.path} holds a bake of another base: {difference}. {advice}")
        if changes := [name for name in recipe if began.get(name, recipe[name]) != recipe[name]]:
            listed = "; ".join(f"{flag(name)} was {began[name]}, not {recipe[name]}" for name in changes)
            raise InputError(f"{self.path} holds a bake with other settings: {listed}. {advice}")
        if self._manifest["corpus"] != corpus:
            raise InputError(
                f"{self.path} holds a bake of another corpus, or its records now make other tokens. {advice}"
            )
        self._require_own_outputs()

    def _read_manifest(self) -> dict[str, Any]:
        manifest = read_json(LocalFile(self.path / MANIFEST))
        if manifest.get("format") != FORMAT:
            raise self._foreign(MANIFEST)
        if (version := manifest.get("format_version")) not in range(1, VERSION + 1):
            raise UnsupportedError(
                f"{self.path} has the format version {version!r}, and this jaxref reads up to {VERSION}"
            )
        match manifest:
            case {
                "base": {"sha256": str(), "settings": dict(), **surplus},
                "corpus": str(),
                "recipe": dict(),
                "written": dict(written),
            } if not surplus and all(isinstance(hashes, list) for hashes in written.values()):
                return manifest
        raise CheckpointError(f"{self.path / MANIFEST} is damaged: it does not say what was being baked")

    def _save_manifest(self, **changes: Any) -> None:
        self._manifest |= changes
        with atomically(self.path / MANIFEST) as partial:
            partial.write_text(json.dumps(self._manifest, indent=2))

    def _foreign(self, name: str) -> InputError:
        advice = "Move it, or use another --out"
        return InputError(f"{self.path / name} is in the way, and is not as this bake wrote it. {advice}")

    def _require_own_outputs(self) -> dict[str, str]:
        present = hashes_of(self.path)
        for name, digest in present.items():
            if digest not in self._manifest["written"].get(name, ()):
                raise self._foreign(name)
        return present

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder on the same disk. What a killed run left in it goes first."""
        path = self.path / SCRATCH
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def publish(self, scratch: Path) -> None:
        """Moves the outputs into place, each whole. The report goes first and comes last: it never describes others."""
        sync(scratch)
        old, new = self._require_own_outputs(), hashes_of(scratch)
        # Both sets are the bake's own while it may be killed between them.
        self._save_manifest(written={name: [of[name] for of in (old, new) if name in of] for name in old | new})
        for name in reversed(OUTPUTS):
            if os.path.lexists(self.path / name):
                (self.path / name).rename(scratch / f"replaced-{name}")
        for name in OUTPUTS:
            if (scratch / name).exists():
                (scratch / name).rename(self.path / name)
        sync(self.path, deep=False)


def digest_of(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_in(path: Path) -> list[Path]:
    """All that lies under a path and is not a folder. A link is not followed."""
    if path.is_symlink() or not path.is_dir():
        return [path]
    return [file for each in sorted(path.iterdir()) for file in files_in(each)]


def hashes_of(folder: Path, names: Sequence[str] = OUTPUTS) -> dict[str, str]:
    """Of each file under these `names`. A link, or anything else that a bake never writes, has an empty one."""
    paths = (path for name in names if os.path.lexists(folder / name) for path in files_in(folder / name))
    return {
        path.relative_to(folder).as_posix(): digest_of(path) if path.is_file() and not path.is_symlink() else ""
        for path in paths
    }
