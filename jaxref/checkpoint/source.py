"""Sources of tensors: files, or arrays in memory."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import gguf
import ml_dtypes
import numpy as np

from jaxref.checkpoint.files import File, require_bytes
from jaxref.errors import CheckpointError, InputError, UnsupportedError
from jaxref.weights.matrix import LowRank
from jaxref.weights.packing import FP8_PREFIX, stays_packed
from jaxref.weights.scaled_rows import row_format
from jaxref.weights.schemes import Asks

# Types whose elements stand alone, under safetensors' names, which GGUF's agree with.
PLAIN_TYPES: dict[str, Any] = {
    "F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2, "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64, "I32": np.int32, "I16": np.int16, "I8": np.int8,
    "U64": np.uint64, "U32": np.uint32, "U16": np.uint16, "U8": np.uint8, "BOOL": np.bool_,
}  # fmt: skip


@dataclass(frozen=True)
class TensorInfo:
    """`shape` counts values, outermost axis first. `kind` is the stored type, such as "BF16" or "Q4_K"."""

    shape: tuple[int, ...]
    kind: str
    nbytes: int
    # Of a quantised module, as in `Matrix`. Each shared array is given as the function that reads it.
    asks: Asks | None = field(default=None, repr=False, kw_only=True)
    shared: Mapping[str, Callable[[], np.ndarray]] = field(
        default_factory=dict, repr=False, compare=False, kw_only=True
    )

    def read_shared(self) -> dict[str, np.ndarray]:
        return {name: read() for name, read in self.shared.items()}

    @property
    def held_bytes(self) -> int:
        """The size in memory: a block type that cannot stay packed is held as float32."""
        return self.nbytes if self.kind in PLAIN_TYPES or stays_packed(self.kind) else 4 * math.prod(self.shape)


class Source(ABC):
    """A checkpoint's tensors by name. Opening one reads only headers. A subclass needs `tensors` and `read`.

    Attributes:
        tensors: For each name, the tensor's `shape`, its stored type as `kind`, such as "BF16" or "Q4_K", and `nbytes`.
        low_rank: What an adapter adds to each weight. It is empty without one.
    """

    tensors: Mapping[str, TensorInfo]
    low_rank: Mapping[Any, LowRank] = MappingProxyType({})  # what an adapter adds, by each weight's `Placement.key`
    unapplied: frozenset[str] = frozenset()  # tensors of the vision tower that an adapter would change
    mmproj: "Source | None" = None  # the second GGUF, which holds the vision tower

    @abstractmethod
    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Reads a tensor, or some of its rows, as stored.

        Args:
            name: The tensor's name in the checkpoint.
            start: The first row, along its first axis.
            stop: The row after the last. By default it reads to the end.

        Returns:
            The rows in their stored type. In a block format they are bytes, which the last axis counts.
        """

    def values(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Reads a tensor, or some of its rows, and decodes it.

        Args:
            name: The tensor's name in the checkpoint.
            start: The first row, along its first axis.
            stop: The row after the last. By default it reads to the end.

        Returns:
            The rows in float64.
        """
        info = self.info(name)
        shared = {key: array[start:stop] if array.ndim > 1 else array for key, array in info.read_shared().items()}
        columns = info.shape[-1] if info.shape else 1
        return decode(self.read(name, start, stop), info.kind, columns, shared).astype(np.float64)

    def info(self, name: str) -> TensorInfo:
        """Gives a tensor's entry in `tensors`, or raises `CheckpointError` if there is none.

        Args:
            name: The tensor's name in the checkpoint.
        """
        if name not in self.tensors:
            raise CheckpointError(f"the tensor {name!r} is missing")
        return self.tensors[name]


def decode(stored: np.ndarray, kind: str, columns: int, shared: Mapping[str, Any] | None = None) -> np.ndarray:
    """Stored values as floats, on the host."""
    if kind in PLAIN_TYPES:
        return stored
    if scaled := row_format(kind):
        return scaled.unpack(np.ascontiguousarray(stored), columns, np.float64, shared or {})
    if kind.startswith(FP8_PREFIX):
        blocks = stored.reshape(*stored.shape[:-1], -1, int(kind.removeprefix(FP8_PREFIX)) + 4)
        scales = blocks[..., :4].copy().view(np.float32).astype(np.float64)
        values = scales * blocks[..., 4:].copy().view(ml_dtypes.float8_e4m3fn).astype(np.float64)
        return values.reshape(*stored.shape[:-1], -1)[..., :columns]
    try:
        with np.errstate(all="ignore"):
            return gguf.quants.dequantize(stored, gguf.GGMLQuantizationType[kind])
    except (KeyError, NotImplementedError):
        raise UnsupportedError(f"tensors of type {kind} cannot be decoded") from None


@functools.cache
def can_decode(kind: str) -> bool:
    """gguf has no public list of the types that it decodes, so it is tried on one block."""
    if kind in PLAIN_TYPES or stays_packed(kind):
        return True
    if kind not in gguf.GGMLQuantizationType.__members__:
        return False
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    try:
        decode(np.zeros(block_bytes, np.uint8), kind, size)
    except UnsupportedError:
        return False
    return True


class MemorySource(Source):
    """A source that holds its tensors in memory.

    Args:
        tensors: Arrays under a checkpoint's tensor names. They are copied, so changing one later changes nothing here.
    """

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        kinds = {np.dtype(dtype): kind for kind, dtype in PLAIN_TYPES.items()}
        self._arrays = {name: np.array(tensor, order="C") for name, tensor in tensors.items()}
        for name, array in self._arrays.items():
            if array.dtype not in kinds:
                raise InputError(f"the tensor {name!r} has the type {array.dtype}, which no checkpoint stores")
            array.flags.writeable = False
        self.tensors = {name: TensorInfo(a.shape, kinds[a.dtype], a.nbytes) for name, a in self._arrays.items()}

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Gives rows of a tensor as a read-only view. The arguments are those of `jaxref.Source.read`."""
        return self._arrays[name][start:stop] if self.info(name).shape else self._arrays[name]


@dataclass(frozen=True)
class Extent:
    """Where a tensor lies."""

    name: str
    info: TensorInfo
    file: File
    offset: int
    repack: Callable[[np.ndarray], np.ndarray] | None = None  # for blocks whose bytes are not in ggml's order


class FileSource(Source):
    def __init__(self, extents: Iterable[Extent]) -> None:
        self._extents: dict[str, Extent] = {}
        for extent in extents:
            if self._extents.setdefault(extent.name, extent) is not extent:
                raise CheckpointError(
                    f"the tensor {extent.name!r} is stored twice, the second time in {extent.file.name}"
                )
        self.tensors = {name: extent.info for name, extent in self._extents.items()}

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        info, extent = self.info(name), self._extents[name]
        shape, begin, size = info.shape, 0, info.nbytes
        if shape and shape[0] and (start, stop) != (0, None):
            part, stride = range(shape[0])[start:stop], info.nbytes // shape[0]
            shape, begin, size = (len(part), *shape[1:]), part.start * stride, len(part) * stride
        raw = extent.file.read(extent.offset + begin, size)
        if info.kind in PLAIN_TYPES:
            return raw.view(PLAIN_TYPES[info.kind]).reshape(shape)
        if not can_decode(info.kind):
            return raw  # whose rows need not be whole bytes
        raw = extent.repack(raw) if extent.repack else raw
        return raw.reshape(*shape[:-1], info.nbytes // max(math.prod(info.shape[:-1]), 1))


def check_extents(file: File, extents: list[Extent], start: int, alignment: int = 1) -> None:
    """Writers lay tensors end to end. A gap or an overlap means that an offset, a shape or a type is damaged."""
    ordered = sorted(extents, key=lambda extent: (extent.offset, extent.info.nbytes))
    if not ordered:
        return
    require_bytes(file, ordered[-1].offset + ordered[-1].info.nbytes)
    ends = [start] + [extent.offset + extent.info.nbytes for extent in ordered]
    for previous_end, extent in zip(ends[:-1], ordered, strict=True):
        if extent.offset != previous_end + -previous_end % alignment:
            raise CheckpointError(
                f"{file.name} is damaged: {extent.name!r} does not begin where the tensor before it ends"
            )
    if file.size - ends[-1] >= alignment:
        raise CheckpointError(f"{file.name} is damaged: {file.size - ends[-1]} bytes follow its last tensor")
