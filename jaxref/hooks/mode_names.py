"""Reads the name of a mode, such as "fp8_block+head" or "q8_0,q4_0+rotated", as docs/reference/arithmetic.md says."""

import functools
import re
from dataclasses import dataclass

from jaxref.errors import InputError

LONGEST_NAME = 100
BLOCK = 128  # elements that share a scale in `_block`
SCALE_RANGE = 1e-30, 1e30  # well within float32
FLOAT_CACHES = ("exact", "f16", "bf16")
GGML_CACHES = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
BY_WEIGHT = ("exact", "int8", "int8_two_pass", "ggml", "checkpoint")  # each weight's own type decides the rounding
MICROSCALED = ("nvfp4", "mxfp4", "mxfp8")

_SCALED = re.compile(r"(fp8|u?int[2-8])_(tensor|token|head|block|g[1-9][0-9]{0,5})")
_SCALED_NAMES = "fp8, intN or uintN (N from 2 to 8) followed by {}, _block or a group such as _g64"


@dataclass(frozen=True)
class VectorFormat:
    """How one vector is rounded."""

    codes: str  # "fp8", "int4" or "uint4" if it has `shared_by` or `scale`, and otherwise the whole name
    shared_by: str | int | None = None  # what has one scale: "tensor", "token", "head", or so many neighbours
    scale: float | None = None  # a fixed one


@dataclass(frozen=True)
class OperandMode:
    format: VectorFormat
    head: bool = False  # whether a head of floats is rounded too


@dataclass(frozen=True)
class CacheMode:
    keys: VectorFormat
    values: VectorFormat
    rotated: bool = False
    read_from: int = 0  # queries at earlier positions read exact rows


def _format(name: str, plain: tuple[str, ...]) -> VectorFormat | None:
    if name in plain:
        return VectorFormat(name)
    if found := _SCALED.fullmatch(name):
        codes, sharing = found.groups()
        return VectorFormat(codes, int(sharing[1:]) if sharing[0] == "g" else BLOCK if sharing == "block" else sharing)
    if found := re.fullmatch(r"fp8:([0-9]*\.?[0-9]+(e-?[0-9]+)?)", name):
        if not SCALE_RANGE[0] <= (scale := float(found[1])) <= SCALE_RANGE[1]:
            raise InputError(f"the scale in {name!r} must be from {SCALE_RANGE[0]} to {SCALE_RANGE[1]}")
        return VectorFormat("fp8", scale=scale)
    return None


@functools.lru_cache
def operand_mode(name: str) -> OperandMode:
    base = name.removesuffix("+head")
    found = _format("fp8_token" if base == "fp8" else base, BY_WEIGHT + MICROSCALED)
    if found is None or found.shared_by == "head":
        raise InputError(
            f"activations must be one of {', '.join(BY_WEIGHT + MICROSCALED)}, fp8, fp8:SCALE, or "
            f"{_SCALED_NAMES.format('_tensor, _token')}; not {name[:LONGEST_NAME]!r}"
        )
    if base != name and base in BY_WEIGHT:
        raise InputError(f"activations={base!r} takes no +head: the head's own type decides whether it is rounded")
    return OperandMode(found, base != name)


@functools.lru_cache
def cache_mode(name: str) -> CacheMode:
    plain, (types, *options) = (*FLOAT_CACHES, *GGML_CACHES, "checkpoint", *MICROSCALED), name.split("+")
    found = [_format("fp8:1" if each == "fp8" else each, plain) for each in types.split(",")]
    if len(formats := [each for each in found if each]) != len(found) or len(found) > 2:
        raise InputError(
            f"kv must be one of {', '.join(plain)}, fp8, fp8:SCALE, or "
            f"{_SCALED_NAMES.format('_tensor, _token, _head')}; or two of those, for keys and values, as in "
            f"q8_0,q4_0; not {name[:LONGEST_NAME]!r}"
        )
    starts = [int(start[1]) for each in options if (start := re.fullmatch(r"from:([0-9]{1,9})", each))]
    if len(starts) > 1 or len(starts) + ("rotated" in options) != len(options):
        raise InputError(f"kv may end in +rotated and +from:POSITION, once each; not {name[:LONGEST_NAME]!r}")
    mode = CacheMode(formats[0], formats[-1], "rotated" in options, sum(starts))
    if mode.read_from and any(each.shared_by == "tensor" for each in formats):
        raise InputError(f"kv={name!r} would scale a whole cache anew at each call: give a fixed scale, as in fp8:0.05")
    return mode
