"""A skill: the mask and the trained tensors of a bake, laid over the base that they were trained on.

It is one safetensors file. Its tensors are named for a layer and a role, and have the shapes that a layer reads:

    3.mask, 3.expert_mask, 3.shared_mask    BOOL, true for the neurons that stay on
    3.gate                                  F32, in place of the base's weight
    3.gate.up, 3.gate.down                  F32, whose product is added to the base's weight
"""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from jaxref.architectures.registry import spec_from_config, spec_from_gguf
from jaxref.architectures.settings import Reading
from jaxref.boundary.writing import sort_metadata
from jaxref.checkpoint.files import LocalFile, read_json
from jaxref.checkpoint.folders import LocalFolder
from jaxref.checkpoint.safetensors_file import read_extents
from jaxref.checkpoint.source import PLAIN_TYPES, FileSource, Source
from jaxref.errors import CheckpointError, JaxrefError, UnsupportedError
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.layout import Layout
from jaxref.loading.placement import Placement
from jaxref.migrations import ReleasedReading
from jaxref.spec import Spec

FORMAT, VERSION = "jaxref-skill", 1
FILE_NAME = "skill.safetensors"
HASHED_AT_ONCE = 64 << 20


@dataclass(frozen=True)
class Fingerprint:
    """What makes a base that base: a hash of its tensors, and the settings that give them their meaning."""

    sha256: str
    settings: dict[str, Any]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Fingerprint":
        digest, settings = hashlib.sha256(), checkpoint.origin.settings
        for name, info in sorted(checkpoint.source.tensors.items()):
            digest.update(json.dumps([name, info.kind, info.shape]).encode())
            rows = max(info.shape[0], 1) if len(info.shape) > 1 else None
            step = max(1, HASHED_AT_ONCE * (rows or 1) // max(info.nbytes, 1))
            for start in range(0, rows or 1, step):
                digest.update(checkpoint.source.read(name, start, rows and start + step).tobytes())
            for _, array in sorted(info.read_shared().items()):
                digest.update(array.tobytes())
        if checkpoint.origin.location.is_gguf:
            own = ("general.architecture", f"{settings['general.architecture']}.")
            settings = {key: value for key, value in settings.items() if key.startswith(own)}
        return cls(digest.hexdigest(), settings)

    def difference(self, other: "Fingerprint", checkpoint: Checkpoint) -> str | None:
        """Settings are compared by the model that they describe, so an edit that changes nothing is no difference."""
        if self.sha256 != other.sha256:
            return f"its tensors have the hash {other.sha256[:12]!r}, and this model's {self.sha256[:12]!r}"
        own, others = (described(checkpoint, each.settings, ReleasedReading()) for each in (self, other))
        if replace(own, limit=None) != replace(others, limit=None):  # a limit changes no result
            return "it has the same tensors as this model, but other settings"
        return None


def described(checkpoint: Checkpoint, settings: Mapping[str, Any], reading: Reading | None = None) -> Spec:
    """The spec that the checkpoint would have with this config or metadata in place of its own."""
    if checkpoint.origin.location.is_gguf:
        return spec_from_gguf(settings, checkpoint.source.tensors, checkpoint.origin.location.file or "", reading)
    return spec_from_config(settings, reading=reading)


@dataclass(frozen=True)
class Skill:
    base: Fingerprint
    tensors: dict[str, np.ndarray]

    def write(self, folder: Path) -> None:
        header = {"format": FORMAT, "format_version": str(VERSION), "base": json.dumps(asdict(self.base))}
        tensors = {name: np.ascontiguousarray(tensor) for name, tensor in self.tensors.items()}
        folder.mkdir()
        (folder / FILE_NAME).write_bytes(save(tensors, header))
        sort_metadata(folder / FILE_NAME)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Skill":
        """From a skill's folder, or the file in it."""
        path = Path(os.path.expanduser(path))
        if path.is_dir() and not (path / FILE_NAME).exists():
            raise CheckpointError(f"{path} is not a skill: it has no {FILE_NAME}. jaxref-bake writes one to DIR/skill")
        file = LocalFile(path / FILE_NAME if path.is_dir() else path)
        source = FileSource(read_extents(file))
        header = read_json(file, 8, int(file.read(0, 8).view("<u8")[0])).get("__metadata__")
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise CheckpointError(f"{file.name} is not a skill. jaxref-bake writes one to DIR/skill")
        if (version := header.get("format_version")) != str(VERSION):
            raise UnsupportedError(f"{file.name} has the format version {version!r}, and this jaxref reads {VERSION}")
        try:
            base = json.loads(header["base"])
        except (KeyError, TypeError, ValueError, RecursionError):
            base = None
        match base:
            case {"sha256": str(sha256), "settings": dict(settings)}:
                return cls(Fingerprint(sha256, settings), {name: source.read(name) for name in source.tensors})
        raise CheckpointError(f"{file.name} is damaged: it does not say which base it was baked on")


def with_skill(checkpoint: Checkpoint, path: str | os.PathLike[str]) -> Checkpoint:
    """The checkpoint as the skill at `path` changes it. Every tensor is read once, to check that it is the right base.

    Shapes stay as they are: a neuron that is switched off has rows of zeros.
    """
    skill = Skill.read(path)
    try:
        difference = Fingerprint.of(checkpoint).difference(skill.base, checkpoint)
    except UnsupportedError as error:
        difference = str(error)
    if difference:
        raise CheckpointError(f"the skill {path} was baked on another base: {difference}")
    folder = Path(os.path.expanduser(path))
    laid_over = (LocalFolder(folder),) if folder.is_dir() else ()
    try:
        source = SkillSource(checkpoint.source, checkpoint.layout, skill)
        return Checkpoint.of(checkpoint.spec, source, replace(checkpoint.origin, skill=str(path), laid_over=laid_over))
    except JaxrefError as error:
        raise CheckpointError(f"the skill {path} is damaged: {error}") from None


def by_tensor(placement: Placement) -> Iterator[tuple[str, Placement, Any]]:
    """Each tensor that holds part of a weight, with its own placement, and the index of that part in the weight."""
    if not placement.per_member:
        yield placement.names[0], placement, ...
        return
    for member, (name, shape) in enumerate(zip(placement.names, placement.stored_shapes, strict=True)):
        own = replace(placement, names=(name,), stored_shapes=(shape,), shape=placement.shape[1:], per_member=False)
        yield name, own, member


@dataclass(frozen=True)
class _Edit:
    """What a skill does to one weight, within one tensor."""

    placement: Placement
    values: np.ndarray | None
    up: np.ndarray | None
    down: np.ndarray | None
    alive: np.ndarray | None

    @property
    def trains(self) -> bool:
        return self.values is not None or self.up is not None

    def train(self, tensor: np.ndarray) -> np.ndarray:
        (name,) = self.placement.names
        tensors = {name: tensor}
        if self.values is not None:
            self.placement.write(self.values.astype(np.float64), tensors)
        if self.up is not None and self.down is not None:
            change: dict[str, np.ndarray] = {}
            self.placement.write(self.up.astype(np.float64) @ self.down.astype(np.float64), change)
            tensors[name] += change[name]
        return tensors[name]

    def switch_off(self, tensor: np.ndarray) -> None:
        """Bytes of zero are values of zero in every block format, so a quantised tensor stays packed."""
        if self.alive is None:
            return
        rows = self.placement.rows
        dead = np.zeros((*self.alive.shape[:-1], rows.total if rows else self.alive.shape[-1]), bool)
        dead[..., rows.index() if rows else slice(None)] = ~self.alive
        (tensor.swapaxes(-1, -2) if self.placement.transposed else tensor)[dead] = 0


class SkillSource(Source):
    """The base's tensors, changed as they are read. Those in `trained` become float32."""

    def __init__(self, base: Source, layout: Layout, skill: Skill) -> None:
        self._base, self._edits = base, _edits(layout, skill.tensors)
        self._latest: tuple[str, np.ndarray] | None = None  # a stack of experts is asked for a slice at a time
        self.trained = {name for name, edits in self._edits.items() if any(edit.trains for edit in edits)}
        transposed = (name for name, edits in self._edits.items() if edits[0].placement.transposed)
        self._decoded = self.trained | {name for name in transposed if base.info(name).kind not in PLAIN_TYPES}
        self.tensors = {
            name: replace(info, kind="F32", nbytes=4 * math.prod(info.shape)) if name in self._decoded else info
            for name, info in base.tensors.items()
        }

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        if name not in self._edits:
            return self._base.read(name, start, stop)
        latest = self._latest
        if latest is None or latest[0] != name:
            latest = self._latest = name, self._edited(name)
        return latest[1][start:stop].copy()

    def _edited(self, name: str) -> np.ndarray:
        if name in self._decoded:
            tensor = self._base.values(name)
            for edit in self._edits[name]:
                tensor = edit.train(tensor)
            tensor = tensor.astype(np.float32, order="C")
        else:
            tensor = self._base.read(name).copy()
        for edit in self._edits[name]:
            edit.switch_off(tensor)
        return tensor


def _edits(layout: Layout, tensors: Mapping[str, np.ndarray]) -> dict[str, list[_Edit]]:
    """By the base's tensor names. Each of the skill's tensors must fit some weight."""
    edits: dict[str, list[_Edit]] = {}
    unused = set(tensors)

    def take(name: str, shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray | None:
        if (tensor := tensors.get(name)) is None:
            return None
        if (tensor.shape, tensor.dtype) != (shape, dtype):
            raise CheckpointError(f"{name!r} should be {np.dtype(dtype)} {shape}, not {tensor.dtype} {tensor.shape}")
        if not np.isfinite(tensor).all():
            raise CheckpointError(f"{name!r} has values that are not finite")
        unused.discard(name)
        return tensor

    for layer, role, placement in layout:
        if layer is None or placement.sharded:
            continue
        label, shape = f"{layer}.{role}", placement.shape
        values, up, down, alive = take(label, shape), None, None, None
        if placement.is_matrix and {f"{label}.up", f"{label}.down"} <= tensors.keys():
            rank = tensors[f"{label}.up"].shape[-1:]
            up, down = take(f"{label}.up", (*shape[:-1], *rank)), take(f"{label}.down", (*shape[:-2], *rank, shape[-1]))
        if (neurons := placement.declared.neurons) is not None and not placement.declared.by_column:
            alive = take(f"{layer}.{neurons}mask", shape[:-1] if placement.is_matrix else shape, bool)
            alive = None if alive is None or alive.all() else alive
        if any(part is not None for part in (values, up, alive)):
            for name, own, index in by_tensor(placement):
                parts = (None if part is None else part[index] for part in (values, up, down, alive))
                edits.setdefault(name, []).append(_Edit(own, *parts))
    if unused:
        raise CheckpointError(f"its tensor {min(unused)!r} belongs to no weight of the base")
    return edits
