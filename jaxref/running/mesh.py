"""Runs the rows of a batch side by side on many devices, of one host or of several. A mesh of None is one device.

Each device runs the ordinary functions on its own rows, under `shard_map`. Left to the compiler, the experts' sort and
the attention's conditions would span the devices. Every host makes the same calls with the same arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from flax import struct
from jax import Array, lax
from jax.core import Tracer
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxref.boundary.meshes import Axes
from jaxref.kernels.dispatch import OwnExperts
from jaxref.kernels.tiles import round_up
from jaxref.weights.matrix import Matrix

AXIS = "devices"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()
Tree = TypeVar("Tree")


class Spread(struct.PyTreeNode):
    """An array whose axes are each dealt out `along` some of the mesh's. With a `length`, its first is padded."""

    data: Array
    length: int | None = struct.field(pytree_node=False)
    along: tuple[Axes, ...] = struct.field(pytree_node=False, default=((AXIS,),))

    def gathered(self) -> Array:
        data = self.data
        for axis, names in enumerate(self.along):
            if names:
                data = lax.all_gather(data, names, axis=axis, tiled=True)
        return data[: self.length]


class Held(NamedTuple):
    """How a caller's devices hold the weights of one role and shape."""

    role: str
    shape: tuple[int, ...]
    experts: Axes  # along which a stack's members are dealt out. They stay there
    along: tuple[Axes, ...]  # as for a `Spread`


class Split(NamedTuple):
    """How the devices of a mesh share a program's work."""

    mesh: Mesh | AbstractMesh
    rows: Axes = (AXIS,)
    weights: frozenset[Held] = frozenset()

    def marked(self, path: tuple, weight: Any) -> Any:
        """A leaf of what the rows have in common, with how it is held."""
        key = getattr(path[-1], "key", None), stored(weight).shape
        for held in (held for held in self.weights if held[:2] == key):
            if any(held.along) and isinstance(weight, Matrix):
                weight = weight.replace(data=Spread(weight.data, None, held.along))
            return OwnExperts(weight, held.experts) if held.experts else weight
        return weight


def stored(weight: Matrix | Array) -> Array:
    return weight.data if isinstance(weight, Matrix) else weight


def mesh_of(devices: Sequence[Any]) -> Mesh | None:
    return Mesh(np.array(devices), (AXIS,)) if len(devices) > 1 else None


def size_of(mesh: Mesh | None) -> int:
    return mesh.size if mesh else 1


def by_rows(mesh: Mesh | Split | None, function: Callable[..., Any], common: Any, rows: Any) -> Any:
    """`function(common, rows)`, with each device taking its own rows, and gathering what is shared out of `common`."""
    if mesh is None:
        return function(common, rows)
    split = mesh if isinstance(mesh, Split) else Split(mesh)
    if split.weights:
        common = jax.tree.map_with_path(split.marked, common, is_leaf=_is(Matrix))
    own = PartitionSpec(split.rows)

    @jax.shard_map(mesh=split.mesh, in_specs=(_partitions(common), own), out_specs=own, check_vma=False)
    def on_each(common: Any, rows: Any) -> Any:
        whole = jax.tree.map(
            lambda leaf: leaf.gathered() if isinstance(leaf, Spread) else leaf, common, is_leaf=_is(Spread)
        )
        return function(whole, rows)

    # A backward pass gathers the weights again, or it would hold those of all the blocks together.
    return (jax.checkpoint(on_each) if any(any(held.along) for held in split.weights) else on_each)(common, rows)


def _partitions(tree: Any, experts: Axes = ()) -> Any:
    def of(leaf: Any) -> Any:
        if isinstance(leaf, OwnExperts):
            return leaf.replace(stack=_partitions(leaf.stack, leaf.axes))
        first, *rest = leaf.along if isinstance(leaf, Spread) else [()]
        return PartitionSpec(experts or first, *rest) if experts or first or rest else WHOLE

    return jax.tree.map(of, tree, is_leaf=_is(Spread, OwnExperts))


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda node: isinstance(node, kinds)


def on_every_device(tree: Tree, mesh: Mesh | None) -> Tree:
    return _placed(tree, mesh, WHOLE)


def split_by_rows(tree: Tree, mesh: Mesh | None) -> Tree:
    return _placed(tree, mesh, SPLIT)


def spread(tree: Tree, mesh: Mesh) -> Tree:
    def of(array: np.ndarray) -> Spread:
        filling = [(0, round_up(len(array), mesh.size) - len(array))] + [(0, 0)] * (array.ndim - 1)
        return Spread(split_by_rows(np.pad(array, filling), mesh), len(array))  # type: ignore[arg-type]

    return jax.tree.map(of, tree)


def _placed(tree: Tree, mesh: Mesh | None, partition: PartitionSpec) -> Tree:
    def place(array: Any) -> Array:
        if isinstance(array, Tracer) or (isinstance(array, Array) and len(array.sharding.device_set) > 1):
            return array
        assert mesh
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, partition), np.asarray(array).__getitem__)

    return jax.tree.map(place, tree) if mesh else jax.device_put(tree)


def filled(rows: Sequence[np.ndarray], mesh: Mesh | None) -> list[np.ndarray]:
    """The rows, then empty ones until each device has as many."""
    return [*rows, *[np.zeros(0, np.int32)] * (-len(rows) % size_of(mesh))]


def on_host(array: Array) -> np.ndarray:
    """All of an array, on every host."""
    return np.asarray(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))
