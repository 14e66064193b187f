"""The precisions in which a kernel can compute."""

import math
from dataclasses import dataclass
from enum import StrEnum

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
