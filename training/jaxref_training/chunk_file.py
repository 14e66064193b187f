"""Chunks in a temporary file, so that a corpus of any length takes little memory."""

import array
import copy
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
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
    position_ids: np.ndarray | None = None  # if records are packed

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def is_record(self) -> np.ndarray:
        return np.zeros(len(self), bool)

    def __getitem__(self, rows: slice | np.ndarray) -> "Chunks":
        needed = np.flatnonzero(self.scored[rows].any(axis=0)).max(initial=0) + 1
        part = rows, slice(_width(needed, self.least or self.tokens.shape[1], self.tokens.shape[1]))
        positions = None if self.position_ids is None else self.position_ids[part]
        return Chunks(self.tokens[part], self.scored[part], self.least, positions)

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
    """`least`, doubled as often as it takes."""
    return min(most, least << (max(int(needed) - 1, 0) // least).bit_length())


class ChunkFile:
    """Holds no padding. A token that is not scored is stored with its bits inverted, which makes it negative."""

    def __init__(self, time: int, longest: int = 0) -> None:
        self._longest, self._widest = max(time, longest), time
        self._time, self._ends, self._is_record = time, array.array("q", [0]), array.array("b")
        self._rows: Sequence[int] | np.ndarray = range(0)
        self._place = f"the corpus's tokens in {tempfile.gettempdir()} (TMPDIR names another folder)"
        with writing(self._place):
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self._ends, self._file.close)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def is_record(self) -> np.ndarray:
        return np.array(self._is_record, bool)[self._rows]

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._ends)[self._rows] // 4

    def append(self, tokens: np.ndarray, scored: np.ndarray, is_record: bool = False) -> None:
        data = np.where(scored, tokens, ~tokens).astype(np.int32).tobytes()
        self._widest = max(self._widest, len(tokens))
        self._ends.append(self._ends[-1] + len(data))
        self._is_record.append(is_record)
        with writing(self._place):
            while data:
                data = data[self._file.write(data) :]
        self._rows = range(len(self._ends) - 1)

    def part(self, rows: slice | np.ndarray) -> "ChunkFile":
        """Some of the chunks, left in the file."""
        part = copy.copy(self)
        part._rows = np.asarray(self._rows, np.int64)[rows]
        return part

    def stored(self, row: int) -> np.ndarray:
        start, end = self._ends[self._rows[row] : self._rows[row] + 2]
        return np.frombuffer(os.pread(self._file.fileno(), end - start, start), np.int32)

    def __getitem__(self, rows: slice | np.ndarray) -> Chunks:
        return self.packed([[row] for row in (range(len(self))[rows] if isinstance(rows, slice) else rows)])

    def packed(self, groups: Sequence[Sequence[int]]) -> Chunks:
        """A row for each group of chunks."""
        rows = [list(map(self.stored, group)) for group in groups]
        shape = len(rows), _width(max((sum(map(len, row)) for row in rows), default=0), self._time, self._longest)
        stored, positions = np.full(shape, ~0, np.int32), np.zeros(shape, np.int32)
        for number, row in enumerate(rows):
            part = number, slice(sum(map(len, row)))
            stored[part], positions[part] = np.concatenate(row), np.concatenate([range(len(each)) for each in row])
        is_packed = any(len(row) > 1 for row in rows)
        return Chunks(np.where(stored < 0, ~stored, stored), stored >= 0, self._time, positions if is_packed else None)

    def blocks(self) -> Iterator[Chunks]:
        step = max(1, TOKENS_AT_ONCE // self._widest)
        return (self[start : start + step] for start in range(0, len(self), step))
