"""The precisions that an engine can declare."""

from enum import StrEnum


class Precision(StrEnum):
    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    LLAMA_CPP = "llama.cpp"


# The largest relative error of one rounding.
F32_UNIT, F16_UNIT, BF16_UNIT = 2.0**-24, 2.0**-11, 2.0**-8
F16_SMALLEST_NORMAL = 2.0**-14
