"""The roundings that a quantised checkpoint asks of an engine. jaxref/hooks/scaled_roundings.py makes them."""

import math
from dataclasses import dataclass
from enum import Enum, auto

# The names of stored scales among a matrix's shared arrays. Those of the cache go by the name of their site.
OPERAND_SCALE = "operand_scale"
CACHE_SCALES = {"key": "key_scale", "value": "value_scale"}


class Scale(Enum):
    """Where the scale of a group of elements comes from. m is their largest magnitude."""

    STORED = auto()  # in the checkpoint
    LARGEST = auto()  # m / the largest code
    HALF_RANGE = auto()  # m / half the distance from the least code to the largest, which is 127.5 in int8
    POWER_ABOVE = auto()  # LARGEST, raised to a power of two
    MICROSCALING = auto()  # a power of two from m's exponent, as in MXFP4
    TWO_LEVELS = auto()  # LARGEST as an E4M3 number, under a stored global scale, as in NVFP4


@dataclass(frozen=True)
class Scheme:
    codes: str  # "INT8", "INT4", "E4M3" or "E2M1"
    scale: Scale
    group: int | None = None  # elements that share a scale. None is all of a token's
    ceiling: float = math.inf  # on m

    @property
    def is_stored(self) -> bool:
        """Whether it needs a number from the checkpoint."""
        return self.scale in (Scale.STORED, Scale.TWO_LEVELS)


@dataclass(frozen=True)
class Unhandled:
    """A rounding that jaxref cannot make. The weights can still be read, so only a run that asks for it is refused."""

    what: str


Asked = Scheme | Unhandled | None


@dataclass(frozen=True)
class Asks:
    """What a config says of one matrix. None leaves the values exact."""

    operand: Asked = None  # the vector that it reads
    cache: Asked = None  # the keys and values of its layer, if it is the matrix that makes the keys
