"""Runs the rows of a batch side by side on many devices, of one host or of several. A mesh of None is one device.

Each device runs the ordinary functions on its own rows, under `shard_map`. Left to the compiler, the experts' sort and
the attention's conditions would span the devices. Every host makes the same calls with the same arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from flax import struct
from jax import Array, lax
from jax.core import Tracer
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxref.kernels.tiles import round_up

AXIS = "devices"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()
Tree = TypeVar("Tree")


class Spread(struct.PyTreeNode):
    """An array whose first axis, of `length` entries, is padded and dealt out to the devices."""

    data: Array
    length: int = struct.field(pytree_node=False)


def mesh_of(devices: Sequence[Any]) -> Mesh | None:
    return Mesh(np.array(devices), (AXIS,)) if len(devices) > 1 else None


def size_of(mesh: Mesh | None) -> int:
    return mesh.size if mesh else 1


def by_rows(mesh: Mesh | None, function: Callable[..., Any], common: Any, rows: Any) -> Any:
    """`function(common, rows)`, with each device taking its own rows, and gathering what is spread of `common`."""
    if mesh is None:
        return function(common, rows)

    def each(choose: Callable[[Any], Any], tree: Any) -> Any:
        return jax.tree.map(choose, tree, is_leaf=lambda leaf: isinstance(leaf, Spread))

    def gathered(leaf: Spread | Array) -> Array:
        return lax.all_gather(leaf.data, AXIS, tiled=True)[: leaf.length] if isinstance(leaf, Spread) else leaf

    partitions = each(lambda leaf: SPLIT if isinstance(leaf, Spread) else WHOLE, common), SPLIT
    on_each = jax.shard_map(mesh=mesh, in_specs=partitions, out_specs=SPLIT, check_vma=False)
    return on_each(lambda common, rows: function(each(gathered, common), rows))(common, rows)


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
