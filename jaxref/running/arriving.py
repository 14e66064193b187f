"""Arrays whose shapes are known before their values are, so that a program can be compiled while they are read."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from jaxref.loading.vision import UnreadTower


@dataclass(frozen=True, eq=False)
class Arriving:
    """A leaf of a pytree, in place of an array."""

    outline: jax.ShapeDtypeStruct
    wait: Callable[[], Array]


def is_arriving(tree: Any) -> bool:
    return any(isinstance(leaf, Arriving) for leaf in jax.tree.leaves(tree))


def outlined(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.outline if isinstance(leaf, Arriving) else leaf, tree)


def arrived(tree: Any) -> Any:
    """Waits for every array, and raises whatever went wrong in reading one."""
    return jax.tree.map(lambda leaf: leaf.wait() if isinstance(leaf, Arriving) else leaf, tree, is_leaf=_is_unread)


def _is_unread(node: Any) -> bool:
    """As a pytree, it would lose its files."""
    return isinstance(node, UnreadTower)


def on_arrival(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, without waiting for them."""
    if not is_arriving(arguments):
        return function(*arguments)
    outlines, structure = jax.tree.flatten(jax.eval_shape(function, *outlined(arguments)))
    results = functools.cache(lambda: jax.tree.leaves(function(*arrived(arguments))))

    def result(number: int) -> Arriving:
        return Arriving(outlines[number], lambda: results()[number])

    return jax.tree.unflatten(structure, map(result, range(len(outlines))))
