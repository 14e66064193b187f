"""How a checkpoint's tensors become the weight that a layer reads, and how values go back."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxref.architectures.family import Rows
from jaxref.checkpoint.files import aligned_empty
from jaxref.checkpoint.source import PLAIN_TYPES, Source, decode
from jaxref.errors import UnsupportedError
from jaxref.layers.declaration import Weight
from jaxref.weights.matrix import Matrix, Weights
from jaxref.weights.packing import FP8_PREFIX, row_bytes, stays_packed
from jaxref.weights.scaled_rows import row_format
from jaxref.weights.schemes import Asks


@dataclass(frozen=True)
class Placement:
    """One weight. Several `names` are the members of a stack, or with `sharded`, runs of its rows."""

    names: tuple[str, ...]
    stored_shapes: tuple[tuple[int, ...], ...]
    shape: tuple[int, ...]
    declared: Weight
    rows: Rows | None = None
    transposed: bool = False  # stored as [columns, rows]
    transposed_by_head: bool = False  # the chosen rows are each head's columns
    per_member: bool = False
    sharded: bool = False

    @property
    def is_matrix(self) -> bool:
        return self.declared.is_matrix

    @property
    def _counts(self) -> list[int]:
        """How many entries of the weight's first axis each of several tensors holds."""
        return [math.prod(shape) // math.prod(self.shape[1:]) for shape in self.stored_shapes]

    @property
    def key(self) -> tuple:
        return self.names, self.rows

    def kind(self, source: Source) -> str:
        kinds = {source.info(name).kind for name in self.names}
        if len(kinds) > 1:
            raise UnsupportedError(f"{self.names[0]!r} and its like mix the types {', '.join(sorted(kinds))}")
        return kinds.pop()

    def asks(self, source: Source) -> Asks | None:
        asks = {source.info(name).asks for name in self.names}
        if len(asks) > 1:
            raise UnsupportedError(f"{self.names[0]!r} and its like ask for different roundings")
        return asks.pop()

    def shared(self, source: Source, chosen: Sequence[int] | np.ndarray | None = None) -> dict[str, Any]:
        """A matrix's `shared` arrays, on the host."""
        if not (first := source.info(self.names[0])).shared:
            return {}
        if self.sharded:
            raise UnsupportedError(f"{self.names[0]!r} is a shard of a table, and cannot have a group index or scales")
        members = range(self.shape[0]) if chosen is None else chosen
        if self.per_member:
            each = [source.info(self.names[member]).read_shared() for member in members]
            return {name: np.stack([own[name] for own in each]) for name in first.shared}
        if len(self.shape) == 2:
            return first.read_shared()
        return {
            name: np.broadcast_to(array, (self.shape[0], array.shape[-1]))[np.asarray(members)]
            for name, array in first.read_shared().items()
        }

    def held_bytes(self, source: Source) -> int:
        if self._must_decode(self.kind(source)):
            return 8 * math.prod(self.shape)
        stored = sum(source.info(name).held_bytes for name in self.names)
        return stored * math.prod(self.shape) // max(sum(map(math.prod, self.stored_shapes)), 1)

    def _must_decode(self, kind: str) -> bool:
        """Packed blocks run along a row, so they can stay packed only if rows stay rows."""
        return kind not in PLAIN_TYPES and (self.transposed or self.transposed_by_head or not self.is_matrix)

    def stays_stored(self, source: Source) -> bool:
        kind = self.kind(source)
        return kind in PLAIN_TYPES or (stays_packed(kind) and not self._must_decode(kind))

    def held(self, source: Source) -> jax.ShapeDtypeStruct:
        """The shape and type of what `read` gives."""
        if (kind := self.kind(source)) in PLAIN_TYPES:
            return jax.ShapeDtypeStruct(self.shape, PLAIN_TYPES[kind])
        if self.stays_stored(source):
            return jax.ShapeDtypeStruct((*self.shape[:-1], row_bytes(kind, self.shape[-1])), np.uint8)
        is_ggml = not (kind.startswith(FP8_PREFIX) or row_format(kind))
        return jax.ShapeDtypeStruct(self.shape, np.float32 if is_ggml else np.float64)

    def read(self, source: Source, chosen: Sequence[int] | np.ndarray | None = None) -> Matrix | np.ndarray:
        """The weight, on the host. `chosen` picks along the first axis: members of a stack, or rows of a table."""
        return self.holding(source, self.read_data(source, chosen), chosen)

    def read_data(self, source: Source, chosen: Sequence[int] | np.ndarray | None = None) -> np.ndarray:
        """As `read`, but only the array that `held` describes."""
        kind, stays = self.kind(source), self.stays_stored(source)

        def piece(name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
            if not stays and row_format(kind):
                return source.values(name, start, stop)
            stored = source.read(name, start, stop)
            return stored if stays else decode(stored, kind, source.info(name).shape[-1])

        if self.per_member:
            members = range(len(self.names)) if chosen is None else chosen
            data = _joined([piece(self.names[member])[None] for member in members])
        elif chosen is None:
            data = _joined([piece(name) for name in self.names])
        else:
            data = _joined([piece(*run) for run in self._runs(np.asarray(chosen))])
        return np.ascontiguousarray(self._arranged(data, self.shape[0] if chosen is None else len(chosen)))

    def holding(self, source: Source, data: Any, chosen: Sequence[int] | np.ndarray | None = None) -> Any:
        """The weight that has this data."""
        if not self.is_matrix:
            return data
        if (low_rank := source.low_rank.get(self.key)) and chosen is not None:
            low_rank = low_rank.select(lambda factor: factor[np.asarray(chosen)])
        shared, asks = self.shared(source, chosen), source.info(self.names[0]).asks
        matrix = Matrix(data, self.kind(source), self.shape[-1], low_rank, shared=shared, asks=asks)
        return matrix if self.stays_stored(source) else matrix.with_values(data)

    def _runs(self, chosen: np.ndarray) -> list[tuple[str, int, int]]:
        """The chosen entries as (tensor, start, stop), neighbours together."""
        starts = np.cumsum([0] + [shape[0] for shape in self.stored_shapes])
        shards = np.searchsorted(starts, chosen, side="right") - 1
        firsts = np.flatnonzero(np.r_[True, (np.diff(chosen) != 1) | (np.diff(shards) != 0)])
        offsets = chosen - starts[shards]
        lasts = np.r_[firsts[1:], len(chosen)] - 1
        return [
            (self.names[shards[a]], int(offsets[a]), int(offsets[b]) + 1) for a, b in zip(firsts, lasts, strict=True)
        ]

    def _arranged(self, data: np.ndarray, count: int) -> np.ndarray:
        if self.transposed:
            data = data.swapaxes(-1, -2)
        if self.rows:
            data = data.take(self.rows.index(), axis=-2 if self.is_matrix else -1)
        if self.transposed_by_head:
            data = data.reshape(count, self.shape[2], self.shape[1]).swapaxes(1, 2)
        shape = (count, *self.shape[1:])
        return data.reshape(*shape[:-1], -1) if self.is_matrix else data.reshape(shape)

    def joined(self, tensors: Mapping[str, Any], weight: Callable[[], Any]) -> Any:
        """As `read`, from plain values that may be traced. Where some of the tensors are absent, `weight()` stands."""
        if len(self.names) == 1 and not self.per_member:
            return self._arranged(tensors[self.names[0]], self.shape[0])
        ends = np.cumsum(self._counts).tolist()
        own = None if tensors.keys() >= set(self.names) else weight()
        pieces = [
            self._arranged(tensors[name][None] if self.per_member else tensors[name], end - start)
            if name in tensors
            else own[start:end]  # type: ignore[index]
            for name, start, end in zip(self.names, [0, *ends], ends, strict=False)
        ]
        return jnp.concatenate(pieces)

    def write(self, values: np.ndarray, tensors: dict[str, np.ndarray]) -> None:
        """The inverse of `read`, for plain values. Rows of a fused tensor that no weight has written are zero."""
        if self.per_member or self.sharded:
            pieces = np.split(values, np.cumsum(self._counts)[:-1])
            tensors.update({n: p.reshape(s) for n, p, s in zip(self.names, pieces, self.stored_shapes, strict=True)})
            return
        (name,), (stored_shape,) = self.names, self.stored_shapes
        if self.rows is None:
            tensors[name] = (values.swapaxes(-1, -2) if self.transposed else values).reshape(stored_shape)
            return
        whole = tensors.setdefault(name, np.zeros(stored_shape, values.dtype))
        whole = whole.swapaxes(-1, -2) if self.transposed else whole
        values = values.swapaxes(1, 2) if self.transposed_by_head else values
        if self.is_matrix:
            whole[..., self.rows.index(), :] = values.reshape(*whole.shape[:-2], -1, whole.shape[-1])
        else:
            whole[..., self.rows.index()] = values


def read_weights(placements: Mapping[str, Placement], source: Source) -> Weights:
    return {role: placement.read(source) for role, placement in placements.items()}


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    if len(pieces) == 1:
        return pieces[0]
    shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
    return np.concatenate(pieces, out=aligned_empty(shape, pieces[0].dtype))
