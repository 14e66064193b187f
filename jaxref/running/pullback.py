"""A `jax.vjp` function that can leave one compiled program and enter another."""

from collections.abc import Callable
from typing import Any

import jax
from flax import struct
from jax import Array


class Pullback(struct.PyTreeNode):
    """It keeps the activations. The weights, which would be copied on their way out, are handed to it again."""

    activations: dict[int, Array]  # by their place among the function's leaves
    weights: tuple[tuple[int, int], ...] = struct.field(pytree_node=False)  # a place, and which weight belongs in it
    structure: Any = struct.field(pytree_node=False)

    @classmethod
    def of(cls, function: Callable[..., Any], weights: Any) -> "Pullback":
        leaves, structure = jax.tree.flatten(function)
        number_of = {id(weight): number for number, weight in enumerate(jax.tree.leaves(weights))}
        places = {place: number_of[id(leaf)] for place, leaf in enumerate(leaves) if id(leaf) in number_of}
        activations = {place: leaf for place, leaf in enumerate(leaves) if place not in places}
        return cls(activations, tuple(places.items()), structure)

    def __call__(self, weights: Any, cotangent: Array) -> Any:
        known = jax.tree.leaves(weights)
        leaves = self.activations | {place: known[number] for place, number in self.weights}
        return jax.tree.unflatten(self.structure, [leaves[place] for place in sorted(leaves)])(cotangent)
