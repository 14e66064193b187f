"""Chunks as a step reads them, and their split over devices."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float, Int

from jaxref.errors import InputError
from jaxref.kernels.tiles import round_up
from jaxref.state import Span
from jaxref_training.corpus import Chunks

AXIS = "batch"
Tree = TypeVar("Tree")


class Batch(NamedTuple):
    span: Span
    targets: Int[Array, "batch time"]
    shares: Float[Array, "batch time"]  # of the mean loss


def mesh_of(devices: int, batch: int) -> Mesh | None:
    """None stands for one device."""
    present = jax.local_devices()
    if devices > len(present):
        raise InputError(f"--devices is {devices}, but JAX finds {len(present)}")
    count = devices or min(len(present), batch)
    return Mesh(np.array(present[:count]), (AXIS,)) if count > 1 else None


def on_every_device(tree: Tree, mesh: Mesh | None) -> Tree:
    return jax.device_put(tree, mesh and NamedSharding(mesh, PartitionSpec()))


def batch_of(chunks: Chunks, dtype: Any, mesh: Mesh | None = None, rows: int = 0) -> Batch:
    """Filled up to `rows`, and to an equal number on each device, with copies that count for nothing."""
    rows = round_up(max(rows, len(chunks)), mesh.size if mesh else 1)
    filled = chunks[np.arange(rows) % len(chunks)]
    time = filled.tokens.shape[1]
    lengths = time - filled.scored[:, ::-1].argmax(axis=1)
    counted = np.roll(filled.scored, -1, axis=1) & (np.arange(rows) < len(chunks))[:, None]
    span = Span(filled.tokens, np.zeros(rows, np.int32), lengths.astype(np.int32))  # type: ignore[arg-type]
    batch = Batch(span, np.roll(filled.tokens, -1, axis=1), (counted / counted.sum()).astype(dtype))  # type: ignore[arg-type]
    return jax.device_put(batch, mesh and NamedSharding(mesh, PartitionSpec(AXIS)))


def by_rows(function: Callable[[Any, Any], Any], mesh: Mesh | None) -> Callable[[Any, Any], Any]:
    """`function(weights, rows)`, with each device taking its own rows through all of the weights."""
    if mesh is None:
        return function
    rows = PartitionSpec(AXIS)
    return jax.shard_map(function, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows, check_vma=False)
