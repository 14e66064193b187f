"""Hash routing: a table names each token's experts, and the router only weighs them."""

import hashlib
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from jaxref.layers.declaration import Constant, Declarations, ReadConstant, Scope
from jaxref.layers.experts import Experts, Routes


class RouteTable:
    """A constant of the computation. A spec is hashed at every call, so it knows the table by a digest."""

    def __init__(self, routes: Int[np.ndarray, "vocab chosen"]) -> None:
        self.routes = np.ascontiguousarray(routes, "<i4")
        self._digest = hashlib.sha256(self.routes.tobytes()).hexdigest()

    def __repr__(self) -> str:
        return f"RouteTable({self._digest[:16]})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RouteTable) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)


@dataclass(frozen=True)
class HashedExperts(Experts):
    table: RouteTable | None = None  # until the checkpoint's tensors are known

    def choose(self, scores: Array, at: Scope) -> tuple[Routes, Array]:
        assert self.table
        return jnp.take(self.table.routes, at.span.tokens, axis=0, mode="clip"), scores

    def declare_choice(self) -> Declarations:
        return ()

    def with_constants(self, read: ReadConstant) -> "HashedExperts":
        held = self.table and self.table.routes
        routes = read(Constant("hashed_routes", (self.chosen,), 0, self.count - 1, by_token=True, held=held))
        return self if routes is None else replace(self, table=RouteTable(routes))
