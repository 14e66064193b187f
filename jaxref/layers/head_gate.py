"""A gate between attention and its output projection: heads * activation(W x)."""

from dataclasses import dataclass
from typing import Literal

from jaxref.kernels.attention.operands import Heads
from jaxref.layers.activations import ACTIVATIONS, Activation
from jaxref.layers.declaration import Declarations, Scope, Vectors
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import Norm


@dataclass(frozen=True)
class HeadGate:
    per: Literal["channel", "head"]
    activation: Activation = "sigmoid"
    bias: bool = False
    with_queries: bool = False  # checkpoints keep each head's rows after those of its query
    heads_norm: Norm | None = None  # of each head, before the gate

    def __call__(self, heads: Heads, x: Vectors, at: Scope) -> Heads:
        heads = self.heads_norm(heads, "heads_norm", at) if self.heads_norm else heads
        return heads * ACTIVATIONS[self.activation](linear(x, "output_gate", at)).reshape(*heads.shape[:3], -1)

    def declare(self, width: int, heads: int, dim: int) -> Declarations:
        if self.heads_norm:
            yield from self.heads_norm.declare("heads_norm", None, heads=heads)
        rows = heads * dim if self.per == "channel" else heads
        yield from projection("output_gate", rows, width, "mixer_in", bias=self.bias, heads=heads)
