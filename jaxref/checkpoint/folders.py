"""The folder that holds a model's files."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

from jaxref.checkpoint.files import JSON_LIMIT, File, LocalFile, MemoryFile
from jaxref.errors import CheckpointError


class Folder(ABC):
    @abstractmethod
    def find(self, name: str) -> File | None:
        """A file, or None if the folder has no such file."""

    def weights(self, name: str) -> File | None:
        """Like `find`, for a large file."""
        return self.find(name)

    def settle(self, *names: str) -> None:  # noqa: B027
        """A folder that has versions keeps to the one of which it already holds one of these files."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    def require(self, name: str, *, weights: bool = False) -> File:
        if (file := self.weights(name) if weights else self.find(name)) is None:
            raise CheckpointError(f"{name} is missing from {self}")
        return file


class LocalFolder(Folder):
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # the tokenizer may be looked for after a change of directory

    def __str__(self) -> str:
        return str(self.path)

    def find(self, name: str) -> File | None:
        return LocalFile(self.path / name) if self.has(name) else None

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path / name)


class MemoryFolder(Folder):
    """Small files as they were when they were read. It asks the folder that they came `of`, if any, for the rest."""

    def __init__(self, of: Folder | None = None, names: Iterable[str] = ()) -> None:
        self._of, self._files = of, dict[str, File | None]()
        for name in names:
            with contextlib.suppress(CheckpointError):  # whoever needs that file will hear of it
                if (file := self.find(name)) is None or file.size <= JSON_LIMIT:
                    self._files[name] = file and MemoryFile(file.name, file.read(0, file.size))

    def __str__(self) -> str:
        return str(self._of or "a model that was made from tensors")

    def find(self, name: str) -> File | None:
        return self._of.find(name) if self._of and name not in self._files else self._files.get(name)

    def has(self, name: str) -> bool:
        return self.find(name) is not None
