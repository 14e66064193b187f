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
    """Each is [chunks, time]. A short chunk is padded with tokens that are not `scored`.

    If long records made them wider than a chunk of `least` tokens, a selection is only as wide as it needs to be.
    """

    tokens: np.ndarray
    scored: np.ndarray
    least: int = 0

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | np.ndarray) -> "Chunks":
        tokens, scored = self.tokens[rows], self.scored[rows]
        needed = np.flatnonzero(scored.any(axis=0)).max(initial=0) + 1
        time = _width(needed, self.least or tokens.shape[1], tokens.shape[1])
        return Chunks(tokens[:, :time], scored[:, :time], self.least)

    def blocks(self) -> Iterator["Chunks"]:
        yield self

    def count_among(self, others: "Chunks | ChunkFile") -> int:
        unmatched = set(self._unpadded())
        for block in others.blocks():
            unmatched.difference_update(block._unpadded())
        return sum(row not in unmatched for row in self._unpadded())

    def _unpadded(self) -> Iterator[bytes]:
        return (row.tobytes().rstrip(b"\0") for row in self.tokens)


def _width(needed: int, least: int, most: int) -> int:
    """`least`, doubled as often as it takes, so that few programs are compiled."""
    return min(most, least << (max(int(needed) - 1, 0) // least).bit_length())


class ChunkFile:
    """Holds no padding. A token that is not scored is stored with its bits inverted, which makes it negative."""

    def __init__(self, time: int, longest: int = 0) -> None:
        self._longest, self._widest = max(time, longest), time
        self._time, self._ends, self._rows = time, array.array("q", [0]), range(0)
        self._place = f"the corpus's tokens in {tempfile.gettempdir()} (TMPDIR names another folder)"
        with writing(self._place):
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self._ends, self._file.close)

    def __len__(self) -> int:
        return len(self._rows)

    def append(self, tokens: np.ndarray, scored: np.ndarray) -> None:
        data = np.where(scored, tokens, ~tokens).astype(np.int32).tobytes()
        self._widest = max(self._widest, len(tokens))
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
        needed = max((self._ends[number + 1] - self._ends[number] for number in numbers), default=0) // 4
        stored = np.full((len(numbers), _width(needed, self._time, self._longest)), ~0, np.int32)
        for row, number in zip(stored, numbers, strict=True):
            start, end = self._ends[number : number + 2]
            row[: (end - start) // 4] = np.frombuffer(os.pread(self._file.fileno(), end - start, start), np.int32)
        return Chunks(np.where(stored < 0, ~stored, stored), stored >= 0, self._time)

    def blocks(self) -> Iterator[Chunks]:
        step = max(1, TOKENS_AT_ONCE // self._widest)
        return (self[start : start + step] for start in range(0, len(self), step))
