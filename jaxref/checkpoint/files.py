"""Files read by offset. A mapped file would kill the process if it were cut, and its pages escape the budget."""

import json
import os
import stat
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jaxref.errors import CheckpointError

JSON_LIMIT = 100 << 20
CONFIG_LIMIT = 8 << 20
ALIGNMENT = 64  # at which JAX's CPU backend takes a buffer without copying it
LFS_POINTER = b"version https://git-lfs"


class File(Protocol):
    name: str
    size: int

    def read(self, offset: int, size: int) -> np.ndarray: ...


class LocalFile:
    """Remembers which file it first saw, and refuses to read from another of the same name."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.absolute()
        try:
            status = self._path.stat()
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a file")
        self.size, self._identity = status.st_size, _identity(status)
        if len(LFS_POINTER) <= self.size < 1024 and self.read(0, len(LFS_POINTER)).tobytes() == LFS_POINTER:
            raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")

    def read(self, offset: int, size: int) -> np.ndarray:
        require_bytes(self, offset + size)
        buffer, done = aligned_empty((size,), np.uint8), 0
        try:
            with open(self._path, "rb", buffering=0) as file:
                file.seek(offset)
                while done < size and (count := file.readinto(buffer[done:].data)):
                    done += count
                unchanged = _identity(os.fstat(file.fileno())) == self._identity
        except OSError as error:
            raise CheckpointError(f"cannot read {self.name}: {error.strerror}") from None
        if done < size or not unchanged:
            raise CheckpointError(f"{self.name} was replaced, changed or cut after it was opened: open the model again")
        return buffer


class MemoryFile:
    def __init__(self, name: str, data: np.ndarray) -> None:
        self.name, self.size, self._data = name, len(data), data

    def read(self, offset: int, size: int) -> np.ndarray:
        require_bytes(self, offset + size)
        return self._data[offset : offset + size]


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def require_bytes(file: File, end: int) -> None:
    if end > file.size:
        raise CheckpointError(f"{file.name} is cut short or damaged: it needs {end} bytes, and has {file.size}")


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def read_json(file: File, offset: int = 0, size: int | None = None, *, limit: int = JSON_LIMIT) -> dict[str, Any]:
    """A JSON object that fills the file, or the given part of it."""
    size = file.size if size is None else size
    if size > limit:
        raise CheckpointError(f"{file.name} is damaged: it claims {size} bytes of JSON, and the limit is {limit}")

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise ValueError(f"the key {key!r} has two values")
            found[key] = value
        return found

    try:
        value = json.loads(file.read(offset, size).tobytes(), object_pairs_hook=without_repeats)
    except RecursionError:
        raise CheckpointError(f"{file.name} is not usable JSON: it is nested too deeply") from None
    except ValueError as error:
        raise CheckpointError(f"{file.name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{file.name} should hold a JSON object, not a {type(value).__name__}")
    return value
