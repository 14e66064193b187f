"""Block formats, decoded on the device.

A decoder takes blocks of bytes, [..., block bytes], to their values, [..., block size]. ggml defines a value as a
float32 result. Every product below is exact in float32, so only a final sum can round: `_as_float32` does that.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.weights.scaled_rows import row_format

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_HALVES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
FP8_PREFIX = "FP8_"  # followed by the number of columns that share a scale


@dataclass(frozen=True)
class BlockFormat:
    size: int
    bytes: int
    decode: Callable[[Array, np.dtype], Array]


def _half(blocks: Array, offset: int, dtype: np.dtype) -> Array:
    """The float16 at a byte offset, as [..., 1]."""
    low, high = (blocks[..., at : at + 1].astype(jnp.uint16) for at in (offset, offset + 1))
    return lax.bitcast_convert_type(low | (high << 8), jnp.float16).astype(dtype)


def _signed(codes: Array) -> Array:
    return lax.bitcast_convert_type(codes, jnp.int8)


def _fields(codes: Array, bits: int, run: int) -> Array:
    """Unpacks `bits`-wide fields: of each `run` bytes, first all the lowest fields, then all the next."""
    shifts = jnp.arange(0, 8, bits, dtype=jnp.uint8)[:, None]
    runs = codes.reshape(*codes.shape[:-1], -1, 1, run)
    return ((runs >> shifts) & ((1 << bits) - 1)).reshape(*codes.shape[:-1], -1)


def _as_float32(values: Array) -> Array:
    # Safe here, unlike for activations: these values are multiples of 2^-24, far from float32's subnormals.
    return lax.reduce_precision(values, 11, 23) if values.dtype == jnp.float64 else values


def _look_up(table: tuple[float, ...], codes: Array, dtype: np.dtype) -> Array:
    return jnp.asarray(table, dtype).at[codes].get(mode="promise_in_bounds")


def _each_group(per_group: Array) -> Array:
    """Spreads one value a group over the 256 channels of a super-block."""
    return jnp.repeat(per_group, 256 // per_group.shape[-1], axis=-1)


def _q8_0(blocks: Array, dtype: np.dtype) -> Array:
    return _half(blocks, 0, dtype) * _signed(blocks[..., 2:]).astype(dtype)


def _q4_0(blocks: Array, dtype: np.dtype) -> Array:
    return _half(blocks, 0, dtype) * (_fields(blocks[..., 2:], 4, 16).astype(dtype) - 8)


def _q4_1(blocks: Array, dtype: np.dtype) -> Array:
    codes = _fields(blocks[..., 4:], 4, 16).astype(dtype)
    return _as_float32(_half(blocks, 0, dtype) * codes + _half(blocks, 2, dtype))


def _five_bits(codes: Array) -> Array:
    return _fields(codes[..., 4:], 4, 16) | (_fields(codes[..., :4], 1, 1) << 4)


def _q5_0(blocks: Array, dtype: np.dtype) -> Array:
    return _half(blocks, 0, dtype) * (_five_bits(blocks[..., 2:]).astype(dtype) - 16)


def _q5_1(blocks: Array, dtype: np.dtype) -> Array:
    return _as_float32(_half(blocks, 0, dtype) * _five_bits(blocks[..., 4:]).astype(dtype) + _half(blocks, 2, dtype))


def _q2_k(blocks: Array, dtype: np.dtype) -> Array:
    scales, minimums = (blocks[..., :16] & 15).astype(dtype), (blocks[..., :16] >> 4).astype(dtype)
    scaled = _each_group(_half(blocks, 80, dtype) * scales) * _fields(blocks[..., 16:80], 2, 32).astype(dtype)
    return _as_float32(scaled - _each_group(_half(blocks, 82, dtype) * minimums))


def _q3_k(blocks: Array, dtype: np.dtype) -> Array:
    codes = _fields(blocks[..., 32:96], 2, 32) | (_fields(blocks[..., :32], 1, 32) << 2)
    scales = _fields(blocks[..., 96:104], 4, 8) | (_fields(blocks[..., 104:108], 2, 4) << 4)
    return _each_group(_half(blocks, 108, dtype) * (scales.astype(dtype) - 32)) * (codes.astype(dtype) - 4)


def _scale_k_codes(blocks: Array, codes: Array, dtype: np.dtype) -> Array:
    """Q4_K and Q5_K: eight groups, each with a 6-bit scale and a 6-bit minimum, in 12 bytes."""
    first, second, third = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]
    scales = jnp.concatenate([first & 63, (third & 15) | (first >> 6 << 4)], axis=-1).astype(dtype)
    minimums = jnp.concatenate([second & 63, (third >> 4) | (second >> 6 << 4)], axis=-1).astype(dtype)
    scaled = _each_group(_half(blocks, 0, dtype) * scales) * codes.astype(dtype)
    return _as_float32(scaled - _each_group(_half(blocks, 2, dtype) * minimums))


def _q4_k(blocks: Array, dtype: np.dtype) -> Array:
    return _scale_k_codes(blocks, _fields(blocks[..., 16:], 4, 32), dtype)


def _q5_k(blocks: Array, dtype: np.dtype) -> Array:
    codes = _fields(blocks[..., 48:], 4, 32) | (_fields(blocks[..., 16:48], 1, 32) << 4)
    return _scale_k_codes(blocks, codes, dtype)


def _q6_k(blocks: Array, dtype: np.dtype) -> Array:
    codes = _fields(blocks[..., :128], 4, 64) | (_fields(blocks[..., 128:192], 2, 32) << 4)
    scales = _half(blocks, 208, dtype) * _signed(blocks[..., 192:208]).astype(dtype)
    return _each_group(scales) * (codes.astype(dtype) - 32)


def _iq4_nl(blocks: Array, dtype: np.dtype) -> Array:
    return _half(blocks, 0, dtype) * _look_up(IQ4_LEVELS, _fields(blocks[..., 2:], 4, 16), dtype)


def _iq4_xs(blocks: Array, dtype: np.dtype) -> Array:
    scales = _fields(blocks[..., 4:8], 4, 1) | (_fields(blocks[..., 2:4], 2, 1) << 4)
    levels = _look_up(IQ4_LEVELS, _fields(blocks[..., 8:], 4, 16), dtype)
    return _each_group(_half(blocks, 0, dtype) * (scales.astype(dtype) - 32)) * levels


def _mxfp4(blocks: Array, dtype: np.dtype) -> Array:
    half_scale = _look_up(tuple(2.0 ** (exponent - 128) for exponent in range(256)), blocks[..., :1], dtype)
    values = half_scale * _look_up(FP4_HALVES, _fields(blocks[..., 1:], 4, 16), dtype)
    return jnp.where(jnp.abs(values) > float(np.finfo(np.float32).max), values * jnp.inf, values)


def _fp8(blocks: Array, dtype: np.dtype) -> Array:
    """jaxref's own packing of block-scaled FP8: a float32 scale, then E4M3 codes. The value is their exact product."""
    scale = lax.bitcast_convert_type(blocks[..., :4], jnp.float32)[..., None]
    return scale.astype(dtype) * lax.bitcast_convert_type(blocks[..., 4:], jnp.float8_e4m3fn).astype(dtype)


GGML_FORMATS = {
    "Q8_0": BlockFormat(32, 34, _q8_0),
    "Q4_0": BlockFormat(32, 18, _q4_0),
    "Q4_1": BlockFormat(32, 20, _q4_1),
    "Q5_0": BlockFormat(32, 22, _q5_0),
    "Q5_1": BlockFormat(32, 24, _q5_1),
    "Q2_K": BlockFormat(256, 84, _q2_k),
    "Q3_K": BlockFormat(256, 110, _q3_k),
    "Q4_K": BlockFormat(256, 144, _q4_k),
    "Q5_K": BlockFormat(256, 176, _q5_k),
    "Q6_K": BlockFormat(256, 210, _q6_k),
    "IQ4_NL": BlockFormat(32, 18, _iq4_nl),
    "IQ4_XS": BlockFormat(256, 136, _iq4_xs),
    "MXFP4": BlockFormat(32, 17, _mxfp4),
}


def block_format(kind: str) -> BlockFormat | None:
    """The format of a stored type that stays packed on the device."""
    if kind.startswith(FP8_PREFIX):
        size = int(kind.removeprefix(FP8_PREFIX))
        return BlockFormat(size, size + 4, _fp8)
    return GGML_FORMATS.get(kind)


def stays_packed(kind: str) -> bool:
    return bool(block_format(kind) or row_format(kind))


def has_few_bits(kind: str) -> bool:
    """Whether a packed type's values are small whole numbers times scales of 16 bits or fewer, or sums of two such."""
    if scaled := row_format(kind):
        return scaled.scales not in ("F32", "F64") and scaled.codes != "TABLE4" and scaled.factor is None
    return kind in GGML_FORMATS


def row_bytes(kind: str, columns: int) -> int:
    if scaled := row_format(kind):
        return sum(scaled.sizes(columns))
    layout = block_format(kind)
    assert layout is not None
    return -(-columns // layout.size) * layout.bytes


def unpack(rows: Array, kind: str, columns: int, dtype: np.dtype, shared: Mapping[str, Array] | None = None) -> Array:
    """[..., row bytes] to [..., columns]."""
    if scaled := row_format(kind):
        return scaled.unpack(jnp.asarray(rows), columns, dtype, {k: jnp.asarray(v) for k, v in (shared or {}).items()})
    layout = block_format(kind)
    assert layout is not None
    values = layout.decode(rows.reshape(*rows.shape[:-1], -1, layout.bytes), dtype)
    return values.reshape(*rows.shape[:-1], -1)[..., :columns]


def block_minimums(rows: Array, kind: str, dtype: np.dtype) -> Array:
    """The constant that Q4_1 and Q5_1 add to each block: [..., row bytes] to [..., blocks]."""
    return _half(rows.reshape(*rows.shape[:-1], -1, GGML_FORMATS[kind].bytes), 2, dtype)[..., 0]
