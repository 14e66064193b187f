"""Where a model's weights are: on one device, stacked or not, or on a mesh. Streaming is the other residence."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxref.checkpoint.source import Source
from jaxref.kernels.precision import in_x64
from jaxref.kernels.tiles import tiles
from jaxref.loading.layout import Layout, check_tied_copy
from jaxref.loading.placement import Placement, read_weights
from jaxref.model import Model
from jaxref.running.mesh import on_every_device, spread
from jaxref.running.stacking import Stacked, stretches_of
from jaxref.spec import Spec
from jaxref.weights.matrix import Weights


@dataclass(frozen=True)
class Residence:
    """All the weights are in memory. It is pure, so they may be traced."""

    spec: Spec
    outer: Weights
    blocks: Sequence[Weights]
    mesh: Mesh | None = None
    waits: bool = False  # for each program, before the next is started

    @classmethod
    def of(cls, model: Model, mesh: Mesh | None = None) -> "Residence":
        return cls(model.spec, model.outer, model.blocks, mesh)

    def each_block(self, layers: Sequence[int]) -> Iterator[Weights]:
        return (self.blocks[layer] for layer in layers)

    def call(self, program: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a program that reads these weights."""
        results = program(*arguments)
        return jax.block_until_ready(results) if self.waits else results


@in_x64  # or float64 weights would be narrowed on their way to the devices
def read_into_memory(
    spec: Spec, layout: Layout, source: Source, mesh: Mesh | None = None, shard: bool = False
) -> Residence:
    """With `shard`, each device holds a share of the weights, and gathers a block's as it runs it."""
    check_tied_copy(layout, source)

    def read(place: int | None) -> Weights:
        weights = read_weights(layout.of(place), source)
        return spread(weights, mesh) if mesh and shard else on_every_device(weights, mesh)

    def read_stack(layers: range) -> Weights:
        """A role at a time, on the host, so that the device never holds a weight twice."""
        by_role = ((role, [layout.blocks[layer][role] for layer in layers]) for role in layout.blocks[layers[0]])
        return {
            role: jax.device_put(
                jax.tree.map(lambda *arrays: np.stack(arrays), *(at.read(source) for at in placements))
            )
            for role, placements in by_role
        }

    if mesh or not tiles().stacks:
        # Virtual CPU devices share a few threads, on which the gathers of two queued programs can block each other.
        waits = shard and jax.default_backend() == "cpu"
        return Residence(spec, read(None), tuple(map(read, range(spec.layers))), mesh, waits)

    def kind_of(at: Placement) -> tuple:
        low_rank = jax.tree.map(np.shape, source.low_rank.get(at.key))
        return at.kind(source), at.stays_stored(source), at.asks(source), low_rank

    kinds = [[kind_of(at) for at in block.values()] for block in layout.blocks]
    for layer in {spec.blocks.index(block) for block in spec.blocks if block.shares}:
        kinds[layer].append((layer,))  # the first to leave a value stands alone, since a scan cannot add to its carry
    stretches = stretches_of([(block, *kind) for block, kind in zip(spec.blocks, kinds, strict=True)])
    return Residence(spec, read(None), Stacked.of(stretches, read_stack))
