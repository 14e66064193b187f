"""The precisions in which a kernel can compute, and how far its tensor cores may shrink a product."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from jaxref.diagnosis.findings import Finding
from jaxref.diagnosis.floors.gauge import SIZE_MARGIN, Trend, root_mean_square
from jaxref.hooks import grids
from jaxref.hooks.grids import Grid

TENSOR_FLOAT = Grid(11, -136, grids.float32.largest)
FLOAT8 = Grid(4, -129, math.inf)  # E4M3's digits. Its range is left open, since operands come with scales


class KernelPrecision(StrEnum):
    F32 = "f32"
    TF32 = "tf32"
    TF32X3 = "tf32x3"  # a float32 product that tensor cores make of three in TF32
    F16 = "f16"
    BF16 = "bf16"
    FP8 = "fp8"


@dataclass(frozen=True)
class KernelArithmetic:
    precision: KernelPrecision
    fused: bool
    # Tensor cores cut values short instead of rounding them. That shrinks a product where Triton hands them float32 as
    # TF32, and where a float32 product is made of three in TF32.
    may_truncate: bool = False

    def __str__(self) -> str:
        return "fused " * self.fused + self.precision

    @property
    def stored(self) -> Grid:
        """The type of operands and results."""
        return {"f16": grids.float16, "bf16": grids.bfloat16}.get(self.precision, grids.float32)

    @property
    def intermediate(self) -> Grid:
        return grids.float32 if self.fused else self.stored

    @property
    def multiplied(self) -> Grid:
        """The type that a product reads."""
        return {"tf32": TENSOR_FLOAT, "fp8": FLOAT8}.get(self.precision, self.stored)


def may_truncate(precision: KernelPrecision, primitives: Counter[str]) -> bool:
    """torch's float32 attention runs on tensor cores unasked. A plain float32 product does so only if it is told to."""
    attends = primitives["dot_general"] > 1 and "exp" in primitives
    return precision in (KernelPrecision.TF32, KernelPrecision.TF32X3) or (precision == KernelPrecision.F32 and attends)


def with_shrinking_allowed(
    judge: Callable[[np.ndarray], Finding], given: np.ndarray, exact: np.ndarray, truncated: np.ndarray | None
) -> tuple[Finding, bool]:
    """Also says whether the allowance was needed. A result may lie anywhere on the line from `exact` to `truncated`.

    The allowance follows from the declared precision and the formula alone. One that grew with the error would let a
    larger fault pass where a smaller one fails.
    """
    finding = judge(given)
    if truncated is None or finding.non_finite:
        return finding, False
    with np.errstate(invalid="ignore"):
        shrinking, error = (np.nan_to_num(x - exact, posinf=0, neginf=0) for x in (truncated, given))
    shrinking = SIZE_MARGIN * shrinking
    if not (most := root_mean_square(shrinking)):
        return finding, False
    needed = False
    if finding.faulty:
        rest = judge(given - np.clip(Trend.of(error, shrinking).scale / most, 0, 1) * shrinking)
        if needed := not rest.faulty:
            finding = replace(rest, relative_error=finding.relative_error, scale_error=finding.scale_error)
    if finding.smallest_scale and (norm := root_mean_square(np.nan_to_num(exact, posinf=0, neginf=0))):
        finding = replace(finding, smallest_scale=finding.smallest_scale + most / norm)
    return finding, needed
