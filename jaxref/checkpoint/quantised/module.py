"""One module's tensors as a format finds them. Types and shapes are checked at once, and values as they are read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from jaxref.checkpoint.source import Source
from jaxref.errors import CheckpointError
from jaxref.weights.matrix import FLOAT_KINDS
from jaxref.weights.scaled_rows import GROUP_INDEX, LEVELS, RowFormat, RowParts, fields
from jaxref.weights.schemes import OPERAND_SCALE, Asked, Asks, Scheme

Shape = tuple[int, ...]
Reader = Callable[[slice], np.ndarray]  # of part of a weight's first axis
ALL = slice(0, None)


@dataclass(frozen=True)
class Packed:
    """A weight, and how to read each of its `RowParts`."""

    shape: Shape
    format: RowFormat
    codes: Reader
    scales: Reader
    offsets: Reader | None = None
    factor: Reader | None = None

    def read(self, part: slice) -> np.ndarray:
        rest = (reader(part) if reader else None for reader in (self.offsets, self.factor))
        return self.format.pack(RowParts(self.codes(part), self.scales(part), *rest), self.shape[-1])


@dataclass(frozen=True)
class Scales:
    kind: str
    read: Reader


@dataclass
class Module:
    """`name` is such as "model.layers.0.mlp.up_proj". A `bare` one is a stack of experts under that very name."""

    name: str
    source: Source
    bare: bool = False
    used: set[str] = field(default_factory=set)
    asks: Asks | None = None
    shared: dict[str, Callable[[], np.ndarray]] = field(default_factory=dict)

    def tensor(self, part: str) -> str:
        if not self.bare:
            return f"{self.name}.{part}"
        return self.name + (part.removeprefix("weight") if part.startswith("weight") else f"_{part}")

    def has(self, part: str) -> bool:
        return self.tensor(part) in self.source.tensors

    def first(self, *parts: str) -> str:
        """The first of these names that is stored, or else the first."""
        return next(filter(self.has, parts), parts[0])

    def kind(self, part: str) -> str | None:
        return self.source.info(self.tensor(part)).kind if self.has(part) else None

    def shape(self, part: str, *axes: int) -> Shape:
        shape = self.source.info(self.tensor(part)).shape
        if len(shape) not in axes or 0 in shape:
            raise self.wrong(part, f"should have {' or '.join(map(str, axes))} axes, none empty, but is {shape}")
        return shape

    def wrong(self, part: str, problem: str) -> CheckpointError:
        return CheckpointError(f"the tensor {self.tensor(part)!r} {problem}")

    def take(self, part: str, kinds: tuple[str, ...], *shapes: Shape) -> Reader:
        name = self.tensor(part)
        info = self.source.info(name)
        if info.kind not in kinds or (shapes and info.shape not in shapes):
            wanted = f"{' or '.join(kinds)} {' or '.join(map(str, dict.fromkeys(shapes)))}".strip()
            raise self.wrong(part, f"should be {wanted}, not {info.kind} {info.shape}")
        self.used.add(name)
        return lambda rows: self.source.read(name, rows.start, rows.stop)

    def pass_over(self, *parts: str) -> None:
        self.used.update(self.tensor(part) for part in parts if self.has(part))

    def finite(self, part: str, kinds: tuple[str, ...], *shapes: Shape, bytes_are: str = "E8M0") -> Scales:
        """Floats, of which some formats store the one-byte types as U8."""
        stored = self.take(part, kinds, *shapes)
        kind = str(self.kind(part)).removeprefix("F8_").replace("U8", bytes_are)

        def read(rows: slice) -> np.ndarray:
            values = stored(rows)
            if not np.isfinite(LEVELS[kind][values.view(np.uint8)] if kind in LEVELS else values).all():
                raise self.wrong(part, "has values that are not finite")
            return values

        return Scales(kind, read)

    def scales(
        self,
        part: str,
        shape: Shape,
        group: int,
        kinds: tuple[str, ...] = FLOAT_KINDS,
        *,
        rows: int = 1,
        bytes_are: str = "E8M0",
    ) -> Scales:
        """Those of a weight of this `shape`, of which a block of `rows` by `group` has one. They are given by row."""
        *stack, height, width = shape
        grid = (*stack, -(-height // rows), -(-width // group))
        shapes = [grid]
        if rows > 1:  # ModelOpt keeps the two axes that it reduced
            shapes.append((*stack, grid[-2], 1, grid[-1], 1))
        if grid[-1] == 1:  # writers drop such axes, or keep them
            shapes += [grid[:-1], *([grid[:-2]] if grid[-2] == 1 else [])]
        stored = self.finite(part, kinds, *shapes, bytes_are=bytes_are)

        def read(chosen: slice) -> np.ndarray:
            if stack or rows == 1:
                values = stored.read(chosen).reshape(-1, *grid[1:])
                return values.take(np.arange(height) // rows, axis=-2) if rows > 1 else values
            return stored.read(ALL).reshape(grid)[np.arange(height)[chosen] // rows]

        return Scales(stored.kind, read)

    def positive(self, part: str, stack: Shape = ()) -> Callable[[], np.ndarray]:
        """One number for each matrix of a stack, as [*stack, 1]."""
        stored = self.take(part, ("F32", "F16", "BF16"), (), (1,), stack, (*stack, 1))

        def read() -> np.ndarray:
            values = stored(ALL).astype(np.float32)
            if not np.all(np.isfinite(values) & (values > 0)):
                raise self.wrong(part, "should hold positive numbers")
            return np.broadcast_to(values.reshape(-1, 1), (math.prod(stack), 1)).reshape(*stack, 1)

        return read

    def factor(self, part: str, shape: Shape) -> Reader:
        read = self.positive(part, shape[:-2])
        return lambda rows: read()[rows if len(shape) > 2 else ALL][..., None]

    def regroup(self, part: str, columns: int, group: int) -> None:
        """The tensor `part` names the group of each column."""
        stored, groups = self.take(part, ("I32", "I64"), (columns,)), -(-columns // group)

        def read() -> np.ndarray:
            index = stored(ALL)
            if index.min() < 0 or index.max() >= groups:
                raise self.wrong(part, f"should name groups from 0 to {groups - 1}, not {index.min()} to {index.max()}")
            return index.astype(np.int32)

        self.shared[GROUP_INDEX] = read

    def reads(self, asked: Asked, scale: str = "input_scale", stack: Shape = (), *, inverted: bool = False) -> None:
        """Says how an engine rounds the vector that this module reads, and where any scale for that is stored."""
        self.asks = Asks(asked)
        if isinstance(asked, Scheme) and asked.is_stored:
            read = self.positive(scale, stack)
            self.shared[OPERAND_SCALE] = (lambda: 1 / read()) if inverted else read


class Method(ABC):
    """A quantisation config, checked as it is made."""

    rounds_operands: bool = False  # of any module
    cache: Asked = None
    cache_scales_optional: bool = False  # if absent, they are 1
    fp8_block: tuple[int, int] | None = None  # `ScaledSource` packs the FP8 tensors that are left as they are

    def cache_of(self, attention: str) -> Asked:
        """How an engine rounds the keys and values of the module with this name."""
        return self.cache

    @abstractmethod
    def packed(self, module: Module) -> Packed | None:
        """The module's weight, or None to leave it as it is stored."""


def word_fields(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` fields along the last axis of packed words."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    return fields(np.pad(stream, [(0, 0)] * (stream.ndim - 1) + [(0, -stream.shape[-1] % bits)]), bits)[..., :count]


def nibbles(codes: np.ndarray) -> np.ndarray:
    """Four-bit codes as a stream of bits."""
    codes = np.pad(codes, [(0, 0), (0, codes.shape[-1] % 2)])
    return codes[:, 0::2] | codes[:, 1::2] << 4


def unsigned(signed: Reader) -> Reader:
    """int8, counted from -128."""
    return lambda rows: signed(rows).view(np.uint8) ^ 128


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)
