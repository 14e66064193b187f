"""The `--kl-divergence-base` file of llama-perplexity: tokens, then 16-bit log-probabilities at each scored position.

It is the bytes `_logits_`; int32 window, vocabulary and window count; each window's int32 tokens, before BOS replaces
the first; and a row for each scored position. A row's codes span the 16 nats below its likeliest token, at most.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from jax import Array

from jaxref.boundary.tokens import check_range
from jaxref.checkpoint.files import LocalFile
from jaxref.corpus.windows import Window
from jaxref.errors import InputError
from jaxref.evaluation.distributions import POSITIONS, Computed
from jaxref.kernels.tiles import round_up
from jaxref.running.executor import Executor
from jaxref.running.mesh import on_host
from jaxref.running.options import Options

MAGIC = b"_logits_"
HEADER = struct.Struct("<8s3i")
RANGE = 16.0
TOP_CODE = 65535


@dataclass(frozen=True)
class BaseGeometry:
    window: int
    vocab: int
    windows: int

    @property
    def row(self) -> np.dtype:
        """The log-probability of token i is scale * codes[i] + least."""
        return np.dtype([("scale", "<f4"), ("least", "<f4"), ("codes", "<u2", (round_up(self.vocab, 2),))])

    def offset(self, number: int, position: int | None = None) -> int:
        """Where a window's rows begin, or the row of one of its positions."""
        first = self.window // 2
        rows = number * (self.window - 1 - first) + (0 if position is None else position - first)
        return HEADER.size + 4 * self.window * self.windows + rows * (8 + 2 * round_up(self.vocab, 2))

    def scored_in(self, start: int) -> tuple[int, slice]:
        """A tile's first scored position, and the part of the tile that is scored."""
        first, stop = max(start, self.window // 2), min(start + POSITIONS, self.window - 1)
        return first, slice(first - start, stop - start)


def is_base_file(name: str) -> bool:
    if not os.path.isfile(path := os.path.expanduser(name)):
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


class BaseReader:
    """A file as a side, which is asked for its windows in order.

    As in llama.cpp, tokens below e^-16 count for nothing. `clipped` counts the targets that lay below a row's range.
    """

    floor = -RANGE

    def __init__(self, path: str, devices: int = 1, dtype: np.dtype | type = np.float64) -> None:
        self._file, self._devices, self._dtype = LocalFile(Path(path).expanduser()), devices, dtype
        self._done, self.clipped = 0, 0
        self.geometry = shape = BaseGeometry(*HEADER.unpack(self._file.read(0, HEADER.size).tobytes())[1:])
        if shape.window < 3 or min(shape.vocab, shape.windows) < 1 or shape.offset(shape.windows) != self._file.size:
            raise InputError(
                f"{path} is cut short or damaged: its {self._file.size} bytes do not fit the {shape.windows} windows "
                f"of {shape.window} tokens and the vocabulary of {shape.vocab} that it declares"
            )

    def windows(self, bos: int | None) -> Iterator[Window]:
        window = self.geometry.window
        for number in range(self.geometry.windows):
            tokens = self._file.read(HEADER.size + 4 * window * number, 4 * window).view("<i4").astype(np.int32)
            check_range(tokens, self.geometry.vocab)
            tokens[0] = tokens[0] if bos is None else bos
            yield Window(tokens, window // 2 + 1, number * window - (bos is not None))

    def rows(self, number: int, first: int, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A window's log-probabilities from the position `first`, with each row's scale and its codes."""
        shape = self.geometry
        rows = self._file.read(shape.offset(number, first), count * shape.row.itemsize).view(shape.row)
        scale, codes = rows["scale"].astype(np.float64), rows["codes"][:, : shape.vocab]
        with np.errstate(invalid="ignore"):  # each caller reports what is not finite
            return scale[:, None] * codes + rows["least"][:, None], scale, codes

    def log_probabilities(self, windows: Sequence[Window], starts: range, chunk: int) -> Iterator[np.ndarray]:
        shape, numbers = self.geometry, range(self._done, self._done + len(windows))
        self._done = numbers.stop
        for start in starts:
            first, part = shape.scored_in(start)
            values = np.zeros((round_up(len(windows), self._devices), POSITIONS, shape.vocab), self._dtype)
            count = part.stop - part.start
            for index, (window, number) in enumerate(zip(windows, numbers, strict=True)):
                decoded, scale, codes = self.rows(number, first, count)
                if not np.isfinite(decoded[:, 0]).all():  # a row's scale and least enter each of its entries
                    raise InputError(f"{self._file.name} holds NaN or infinity in window {number}")
                values[index, part] = decoded
                targets = codes[np.arange(count), window.tokens[first + 1 :][:count]]
                self.clipped += int(((targets == 0) & np.isclose(scale * TOP_CODE, RANGE)).sum())
            yield values


class BaseWriter(Computed):
    """A side that writes what it computes, and is asked for its windows in order."""

    def __init__(self, executor: Executor, options: Options, windows: Sequence[Window], file: IO[bytes]) -> None:
        super().__init__(executor, options)
        self._file, self._done, vocab = file, 0, executor.spec.vocab
        self._geometry = BaseGeometry(len(windows[0].tokens), vocab, len(windows))
        file.write(HEADER.pack(MAGIC, self._geometry.window, vocab, len(windows)))
        for window in windows:
            tokens = window.tokens.astype("<i4")
            tokens[0] = tokens[0] if window.displaced is None else window.displaced
            file.write(tokens.tobytes())

    def log_probabilities(self, windows: Sequence[Window], starts: range, chunk: int) -> Iterator[Array]:
        numbers = range(self._done, self._done + len(windows))
        self._done = numbers.stop
        for start, values in zip(starts, super().log_probabilities(windows, starts, chunk), strict=True):
            self._write(numbers, start, on_host(values))
            yield values

    def _write(self, numbers: range, start: int, log_probabilities: np.ndarray) -> None:
        first, part = self._geometry.scored_in(start)
        for number, values in zip(numbers, log_probabilities[:, part], strict=False):  # the rest are padding
            values = np.nan_to_num(values.astype(np.float64))  # a loss that is not finite is refused right after
            top, rows = values.max(axis=-1), np.zeros(len(values), self._geometry.row)
            rows["least"] = np.maximum(values.min(axis=-1), top - RANGE)
            rows["scale"] = np.maximum(top - rows["least"], 0) / TOP_CODE
            steps = (values - rows["least"][:, None]) / np.where(rows["scale"], rows["scale"], np.inf)[:, None]
            rows["codes"][:, : self._geometry.vocab] = np.rint(steps).clip(0, TOP_CODE)
            self._file.seek(self._geometry.offset(number, first))
            self._file.write(rows.tobytes())
