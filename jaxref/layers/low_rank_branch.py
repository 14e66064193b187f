"""A small branch beside attention, which Gemma 3n calls LAuReL: x + norm(up(down x))."""

from dataclasses import dataclass

from jaxref.layers.declaration import Declarations, Layer, Scope, Vectors
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import BLOCKS_NORM, Norm


@dataclass(frozen=True)
class LowRankBranch(Layer):
    rank: int
    norm: Norm = BLOCKS_NORM

    def apply(self, x: Vectors, state: None, at: Scope) -> tuple[Vectors, None]:
        return x + self.norm(linear(linear(x, "down", at), "up", at), "up_norm", at), None

    def declare(self, width: int) -> Declarations:
        yield from projection("down", self.rank, width)
        yield from projection("up", width, self.rank)
        yield from self.norm.declare("up_norm", width)
