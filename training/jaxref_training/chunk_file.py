"""Chunks in a temporary file, so that a corpus of any length takes little memory."""

import array
import copy
import os
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxref.boundary.writing import writing

TOKENS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Chunks:
    """Each is [chunks, time]. A short chunk is padded with tokens that are not `scored`."""

    tokens: np.ndarray
    scored: np.ndarray

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | np.ndarray) -> "Chunks":
        return Chunks(self.tokens[rows], self.scored[rows])

    def blocks(self) -> Iterator["Chunks"]:
        yield self

    def count_among(self, others: "Chunks | ChunkFile") -> int:
        unmatched = {row.tobytes() for row in self.tokens}
        for block in others.blocks():
            unmatched.difference_update(row.tobytes() for row in block.tokens)
        return sum(row.tobytes() not in unmatched for row in self.tokens)


class ChunkFile:
    """Holds no padding. A token that is not scored is stored with its bits inverted, which makes it negative."""

    def __init__(self, time: int) -> None:
        self._time, self._ends, self._rows = time, array.array("q", [0]), range(0)
        self._place = f"the corpus's tokens in {tempfile.gettempdir()} (TMPDIR names another folder)"
        with writing(self._place):
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self._ends, self._file.close)

    def __len__(self) -> int:
        return len(self._rows)

    def append(self, tokens: np.ndarray, scored: np.ndarray) -> None:
        data = np.where(scored, tokens, ~tokens).astype(np.int32).tobytes()
        self._ends.append(self._ends[-1] + len(data))
        with writing(self._place):
            while data:
                data = data[self._file.write(data) :]
        self._rows = range(len(self._ends) - 1)

    def part(self, rows: slice) -> "ChunkFile":
        """Some of the chunks, left in the file."""
        part = copy.copy(self)
        part._rows = self._rows[rows]
        return part

    def __getitem__(self, rows: slice | np.ndarray) -> Chunks:
        numbers = self._rows[rows] if isinstance(rows, slice) else [self._rows[row] for row in rows]
        stored = np.full((len(numbers), self._time), ~0, np.int32)
        for row, number in zip(stored, numbers, strict=True):
            start, end = self._ends[number : number + 2]
            row[: (end - start) // 4] = np.frombuffer(os.pread(self._file.fileno(), end - start, start), np.int32)
        return Chunks(np.where(stored < 0, ~stored, stored), stored >= 0)

    def blocks(self) -> Iterator[Chunks]:
        step = max(1, TOKENS_AT_ONCE // self._time)
        return (self[start : start + step] for start in range(0, len(self), step))
