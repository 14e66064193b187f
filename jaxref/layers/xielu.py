"""xIELU, an activation with two learned scalars. It is p x² + β x above 0, and n (expm1(min(x, ε)) - x) + β x below.

What is learned comes before a softplus: p = softplus(positive), and n = β + softplus(negative).
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxref.layers.declaration import Constant, Declarations, ReadConstant, Scope, weight

LEARNED = "xielu_positive", "xielu_negative"
LARGEST = 1e30


@dataclass(frozen=True)
class Xielu:
    beta: float = 0.5
    epsilon: float = -1e-6
    learned: tuple[float, float] | None = None  # where a file states them as settings, and not as tensors

    def __call__(self, x: Array, at: Scope) -> Array:
        stored = self.learned or [at.weights[role] for role in LEARNED]
        positive, negative = (jax.nn.softplus(jnp.asarray(each, x.dtype)) for each in stored)
        below = (self.beta + negative) * (jnp.expm1(jnp.minimum(x, self.epsilon)) - x)
        return jnp.where(x > 0, positive * x * x, below) + self.beta * x

    def declare(self) -> Declarations:
        return () if self.learned else (weight(role, scalar=1) for role in LEARNED)

    def with_constants(self, read: ReadConstant) -> "Xielu":
        def stored(name: str, own: float) -> float:
            found = read(Constant(f"xielu_{name}", (), -LARGEST, LARGEST, whole=False, held=own))
            return own if found is None else float(found)

        return replace(self, beta=stored("beta", self.beta), epsilon=stored("epsilon", self.epsilon))
