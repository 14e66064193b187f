"""jaxref's own packing of quantised safetensors: each row holds its codes, and then its scales and offsets.

Rows can then be cut, fused, stacked and streamed as those of any other matrix. One decoder serves the host and the
device. A row of zero bytes has values of zero.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxref.errors import InputError

FLOATS: dict[str, Any] = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
LEVELS = {
    "E2M1": np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64),
    "E4M3": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64),
    "E8M0": np.append(2.0 ** np.arange(-127, 128), np.nan),
}
# Arrays that all the rows of a matrix share, and that its values depend on.
GROUP_INDEX, CODE_LEVELS = "group_index", "code_levels"
KIND = re.compile(
    r"(INT[1-8]|E2M1|E4M3|TABLE4)_G(\d+)_(F64|F32|F16|BF16|E4M3|E8M0)(?:_(ZERO|BIAS))?(?:_(TIMES|OVER))?(_INDEXED)?"
)


class RowParts(NamedTuple):
    """Each is [..., rows, n], or broadcasts to that."""

    codes: np.ndarray  # a stream of bits, from the low bits of each byte
    scales: np.ndarray
    offsets: np.ndarray | None = None  # zero points as bytes, or biases of the scales' type
    factor: np.ndarray | None = None


@dataclass(frozen=True)
class RowFormat:
    """A value is (code - zero point) * scale + bias, and then times or over its row's factor."""

    codes: str  # INT1 to INT8, E2M1, E4M3, or TABLE4 for codes that index the matrix's own levels
    group: int  # columns that share a scale
    scales: str  # their type
    offset: str | None = None  # ZERO or BIAS. With neither, an integer's zero point is the middle of its range
    factor: str | None = None  # TIMES or OVER
    indexed: bool = False  # an index names each column's group

    @property
    def kind(self) -> str:
        parts = self.codes, f"G{self.group}", self.scales, self.offset, self.factor, "INDEXED" * self.indexed
        return "_".join(filter(None, parts))

    @property
    def bits(self) -> int:
        return {"E2M1": 4, "E4M3": 8}.get(self.codes) or int(self.codes[-1])

    def sizes(self, columns: int) -> tuple[int, int, int, int]:
        """The bytes of each of a row's parts."""
        groups = -(-columns // self.group)
        scales = groups * np.dtype(FLOATS.get(self.scales, np.uint8)).itemsize
        offsets = {None: 0, "ZERO": groups, "BIAS": scales}[self.offset]
        return -(-columns // 8) * self.bits, scales, offsets, 4 * bool(self.factor)

    def pack(self, parts: RowParts, columns: int) -> np.ndarray:
        ends = np.cumsum(self.sizes(columns))
        rows = np.zeros((*parts.codes.shape[:-1], ends[-1]), np.uint8)
        for part, place in zip(parts, np.split(rows, ends[:-1], axis=-1), strict=True):
            if part is not None:
                raw = np.ascontiguousarray(part).view(np.uint8)[..., : place.shape[-1]]
                place[..., : raw.shape[-1]] = raw
        return rows

    def unpack(self, rows: Any, columns: int, dtype: Any, shared: Mapping[str, Any]) -> Any:
        """[..., row bytes] to [..., columns], in NumPy or in JAX, as `rows` is."""
        xp = rows.__array_namespace__()
        codes, scales, offsets, factor = xp.split(rows, np.cumsum(self.sizes(columns))[:-1], axis=-1)

        def own(name: str) -> Any:
            if name not in shared:
                raise InputError(f"a {self.kind} matrix has lost its {name}: a Source must keep its base's TensorInfo")
            return shared[name]

        def each_column(per_group: Any) -> Any:
            if not self.indexed:
                return xp.repeat(per_group, self.group, axis=-1)[..., :columns]
            index = own(GROUP_INDEX)
            return per_group[..., index] if index.ndim == 1 else xp.take_along_axis(per_group, index[..., None, :], -1)

        codes = fields(codes, self.bits)[..., :columns]
        if self.codes == "TABLE4":
            levels = own(CODE_LEVELS).astype(dtype)
            values = levels[codes] if levels.ndim == 1 else xp.take_along_axis(levels[..., None, :], codes, -1)
        elif self.codes in LEVELS:
            values = numbers(codes, self.codes, dtype)
        elif self.offset == "ZERO":
            values = codes.astype(dtype) - each_column(offsets).astype(dtype)
        else:
            values = codes.astype(dtype) - (0 if self.offset else 1 << (self.bits - 1))
        values = values * each_column(numbers(scales, self.scales, dtype))
        if self.offset == "BIAS":
            values = values + each_column(numbers(offsets, self.scales, dtype))
        if self.factor is None:
            return values
        factor = numbers(factor, "F32", dtype)
        return values * factor if self.factor == "TIMES" else values / xp.where(factor == 0, 1, factor)


@functools.cache
def row_format(kind: str) -> RowFormat | None:
    if not (found := KIND.fullmatch(kind)):
        return None
    return RowFormat(found[1], int(found[2]), found[3], found[4], found[5], bool(found[6]))


def fields(stream: Any, bits: int) -> Any:
    """The `bits`-wide fields of a stream of bytes, from the low bits of each. They may straddle bytes."""
    if 8 % bits == 0:
        found = stream[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    else:
        runs = stream.reshape(*stream.shape[:-1], -1, bits).astype(np.uint16)  # of eight fields
        byte, shift = np.divmod(np.arange(8, dtype=np.uint16) * bits, 8)
        found = (runs[..., byte] | runs[..., np.minimum(byte + 1, bits - 1)] << 8) >> shift
    return (found & ((1 << bits) - 1)).astype(np.uint8).reshape(*stream.shape[:-1], -1)


def numbers(raw: Any, kind: str, dtype: Any) -> Any:
    """Bytes as the numbers of a float type."""
    xp = raw.__array_namespace__()
    if kind in LEVELS:
        return xp.asarray(LEVELS[kind].astype(dtype))[raw]
    if kind == "F64" and dtype != np.float64:
        # A float32 program may run where float64 does not exist, so the exponent is rebiased and the digits are cut.
        low, high = raw.view(np.uint32)[..., 0::2], raw.view(np.uint32)[..., 1::2]
        magnitude = (xp.clip(high << 1 >> 1, 896 << 20, 1151 << 20) - (896 << 20)) << 3 | low >> 29
        return (high >> 31 << 31 | magnitude).view(np.float32).astype(dtype)
    if kind == "F64" and xp is not np:
        return from_words(raw.view(np.uint32).reshape(*raw.shape[:-1], -1, 2))
    return raw.view(FLOATS[kind]).astype(dtype)


def from_words(words: Any) -> Any:
    """Float64 from the low and high 32 bits of each, by arithmetic: a TPU cannot cast to it. Subnormals become 0."""
    xp, low, high = words.__array_namespace__(), words[..., 0], words[..., 1]
    fraction = ((high & 0xFFFFF).astype(np.float64) + low.astype(np.float64) * 2.0**-32) * 2.0**-20
    power = xp.asarray(np.r_[0, 2.0 ** np.arange(-1022, 1024), np.inf])[high >> 20 & 0x7FF]
    size = xp.where(xp.isinf(power) & (fraction > 0), np.nan, (1 + fraction) * power)
    return xp.where(high >> 31 == 1, -size, size)
