"""One array of an engine's, as rows of positions, with what was lost when it was stored."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxref.boundary.arrays import as_numpy
from jaxref.diagnosis.precisions import BF16_UNIT, F16_SMALLEST_NORMAL, F16_UNIT, F32_UNIT
from jaxref.errors import InputError

UNITS = {"float64": 0.0, "float32": F32_UNIT, "float16": F16_UNIT, "bfloat16": BF16_UNIT}
TILE_ELEMENTS = 1 << 23  # of an array, worked on at once
BY_ROW = ("array", "step", "known", "columns", "contexts")


def _static(default: Any) -> Any:
    return field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Values:
    """[positions, channels], at the last positions of a dump."""

    array: np.ndarray
    unit: float = _static(0.0)  # the largest relative error of the stored type
    normalised: bool = _static(False)  # log-probabilities, which stand for logits up to a constant in each row
    step: np.ndarray | None = None  # of each row's codes, in a llama.cpp base file
    known: np.ndarray | None = None  # None is all
    columns: np.ndarray | None = None  # the channel of each element, where a row holds only some
    drift: float = _static(math.inf)  # how far a whole row of log-probabilities may be off
    gaps: bool = _static(False)  # whether -inf stands for unknown, which `rows` has yet to put into `known`
    contexts: np.ndarray | None = None  # positions that share one make the same errors
    temperature: float = _static(1.0)  # by which the logits were divided

    def rows(self, start: int = 0, stop: int | None = None) -> "Values":
        """Ready for arithmetic. A large dump stays as it came, and only a few of its rows at a time are made so."""
        parts = {name: array[start:stop] for name in BY_ROW if (array := getattr(self, name)) is not None}
        array = parts["array"].astype(np.float64 if self.array.itemsize == 8 else np.float32, copy=False)
        if self.gaps:
            parts["known"] = (array != -np.inf) & parts.get("known", True)
            array = np.where(parts["known"], array, 0)
        return replace(self, **parts | {"array": array}, gaps=False)

    def head(self, rows: int) -> "Values":
        return self.rows(0, max(rows, 0))

    def tiles(self) -> list[tuple[int, int]]:
        return row_tiles(*self.array.shape)

    def counts(self) -> np.ndarray:
        """How many elements are known in each row."""
        if self.known is None and not self.gaps:
            return np.full(len(self.array), self.array.shape[1])
        return np.concatenate([np.asarray(self.rows(*tile).known).sum(axis=1) for tile in self.tiles()])

    def sample(self, width: int) -> np.ndarray:
        """Some columns for each row: the known ones first, and else a fixed random choice."""
        order = np.random.default_rng(0).permutation(self.array.shape[1])
        if self.known is None and not self.gaps:
            return np.broadcast_to(np.sort(order[:width]), (len(self.array), width))
        unknown = (~np.asarray(self.rows(*tile).known, bool)[:, order] for tile in self.tiles())
        return np.concatenate([order[np.argsort(each, axis=1, kind="stable")[:, :width]] for each in unknown])

    def at(self, columns: np.ndarray) -> "Values":
        wide = {name: each for name in ("array", "known", "columns") if (each := getattr(self, name)) is not None}
        narrow: dict[str, Any] = {name: np.take_along_axis(each, columns, 1) for name, each in wide.items()}
        return replace(replace(self, columns=columns), **narrow).rows()


def row_tiles(rows: int, width: int) -> list[tuple[int, int]]:
    size = max(1 << int(math.log2(max(TILE_ELEMENTS / width, 1))), 16)
    return [(start, min(start + size, rows)) for start in range(0, rows, size)]


def joined_rows(tiles: list[np.ndarray]) -> np.ndarray:
    return tiles[0] if len(tiles) == 1 else np.concatenate(tiles)


def as_floats(name: str, given: Any) -> np.ndarray:
    array = as_numpy(name, given)
    if array.dtype.name not in UNITS:
        raise InputError(f"{name} must be floats of 16, 32 or 64 bits, not {array.dtype}")
    if not array.size:
        raise InputError(f"{name} is empty")
    return array


def as_values(name: str, given: Any) -> Values:
    array = as_floats(name, given)
    return Values(without_batch(name, array[None] if array.ndim == 1 else array, 2), UNITS[array.dtype.name])


def without_batch(name: str, array: np.ndarray, axes: int) -> np.ndarray:
    if array.ndim == axes + 1 and len(array) == 1:
        return array[0]
    if array.ndim != axes:
        raise InputError(f"{name} must be of one sequence, but has the shape {list(array.shape)}: check each row alone")
    return array


def require_same(name: str, one: Values, other: Values) -> None:
    """Of a value that was given twice, only one copy is judged."""
    tolerances = {"rtol": 2 * max(one.unit, other.unit), "atol": F16_SMALLEST_NORMAL * (one.unit != other.unit)}
    rows = min(len(one.array), len(other.array))
    first, second = (each.rows(len(each.array) - rows).array for each in (one, other))
    if first.shape != second.shape or not np.allclose(first, second, equal_nan=True, **tolerances):
        raise InputError(f"{name} is given twice, once as a site, and the two differ: keep one")


def contexts_of(tokens: np.ndarray) -> np.ndarray:
    """A number for each position, which is the same wherever the token and the one before it are."""
    pairs = np.stack([np.concatenate([tokens[:1], tokens[:-1]]), tokens], axis=1)
    return np.unique(pairs, axis=0, return_inverse=True)[1].ravel()
