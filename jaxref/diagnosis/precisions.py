"""The arithmetic that an engine can declare."""

from dataclasses import dataclass
from enum import StrEnum

from jaxref.hooks.modes import EXACT, Arithmetic
from jaxref.hooks.sites import Holds


class Precision(StrEnum):
    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    TF32 = "tf32"  # float32, but what enters a product keeps 11 bits
    LLAMA_CPP = "llama.cpp"  # through BLAS or not, as the dump shows
    LLAMA_CPP_BLAS = "llama.cpp-blas"
    LLAMA_CPP_NO_BLAS = "llama.cpp-no-blas"

    @property
    def is_llama_cpp(self) -> bool:
        return self.startswith(Precision.LLAMA_CPP)


# The largest relative error of one rounding.
F32_UNIT, F16_UNIT, BF16_UNIT = 2.0**-24, 2.0**-11, 2.0**-8
F16_SMALLEST_NORMAL = 2.0**-14
# An H100 cuts each term of an FP8 sum short. The scatter and the loss for each term are fitted to one.
FP8_SCATTER, FP8_LOSS = 0.46 * 2.0**-14, 0.07 * 2.0**-14
FP8_PROMOTED_EVERY = 128  # terms, after which a careful FP8 product moves its sum to float32

Points = tuple[str | Holds, ...]  # some sites, by their names or by what they hold


@dataclass(frozen=True)
class Profile:
    """An arithmetic whose floor can be measured. `extra` adds relative error at some points, as a stray cast does."""

    precision: Precision
    roundings: Arithmetic = EXACT  # that a noisy run makes besides
    through_blas: bool = False
    narrows: bool = True  # llama.cpp's activation rounding, unless the run makes a declared one instead
    extra: tuple[Points, float] = ((), 0.0)
    padding: int = 0  # positions before the first token, which the engine may count, and so round larger angles
    rescales: bool = False  # whether it may change a quantised checkpoint's scales

    @classmethod
    def of(cls, precision: Precision, roundings: Arithmetic, padding: int = 0) -> "Profile":
        """As an engine declares it."""
        return cls(
            precision,
            roundings,
            precision == Precision.LLAMA_CPP_BLAS,
            roundings.activations == "exact",
            padding=padding,
        )

    def __str__(self) -> str:
        inferred = self.through_blas and self.precision == Precision.LLAMA_CPP
        return f"{self.precision} through BLAS" if inferred else str(self.precision)

    @property
    def unit(self) -> float:
        return {Precision.F16: F16_UNIT, Precision.BF16: BF16_UNIT}.get(self.precision, F32_UNIT)

    @property
    def smallest_normal(self) -> float:
        return F16_SMALLEST_NORMAL * (self.precision == Precision.F16)

    def holds(self, kind: str) -> bool:
        """Whether the engine can keep a weight of this stored type without rounding it."""
        return self.unit == F32_UNIT or kind == "BF16" or kind == self.precision.upper()
