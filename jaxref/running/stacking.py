"""Equal periods of layers, held as stacks, so that one scan can run them with a handful of arguments."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct

from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.placement import Placement
from jaxref.running.arriving import on_arrival

LONGEST_PERIOD = 8


class Stretch(NamedTuple):
    """Layers that repeat every `period`."""

    layers: range
    period: int

    @property
    def members(self) -> list[range]:
        """For each place in the period, the layers that stand there."""
        return [self.layers[offset :: self.period] for offset in range(self.period)]


def stretches_of(kinds: Sequence[Hashable]) -> tuple[Stretch, ...]:
    """Cuts the layers, from the first on, into the longest stretches that repeat."""

    def longest(first: int, period: int) -> Stretch:
        end = first + period
        while kinds[end : end + period] == kinds[first : first + period]:
            end += period
        return Stretch(range(first, end), period) if end > first + period else Stretch(range(first, first + 1), 1)

    stretches: list[Stretch] = []
    while (first := stretches[-1].layers.stop if stretches else 0) < len(kinds):
        candidates = (longest(first, period) for period in range(1, LONGEST_PERIOD + 1))
        stretches.append(max(candidates, key=lambda stretch: len(stretch.layers)))
    return tuple(stretches)


class Stacked(struct.PyTreeNode, Sequence):
    """A pytree for each layer. Those at one place in a stretch's period are one, whose arrays count them first."""

    stacks: tuple[tuple[Any, ...], ...]
    stretches: tuple[Stretch, ...] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, stretches: tuple[Stretch, ...], stack_of: Callable[[range], Any]) -> "Stacked":
        return cls(tuple(tuple(map(stack_of, stretch.members)) for stretch in stretches), stretches)

    def __len__(self) -> int:
        return self.stretches[-1].layers.stop

    def __getitem__(self, layer: Any) -> Any:
        for stretch, stacks in zip(self.stretches, self.stacks, strict=True):
            if layer in stretch.layers:
                repeat, place = divmod(layer - stretch.layers.start, stretch.period)
                return on_arrival(_entry, stacks[place], repeat)
        raise IndexError(layer)


@jax.jit
def _entry(stack: Any, index: int) -> Any:
    return jax.tree.map(lambda array: array[index], stack)


def stretches_in(checkpoint: Checkpoint) -> tuple[Stretch, ...]:
    """Layers can share a stack only if they are also stored alike."""
    spec, layout, source = checkpoint.spec, checkpoint.layout, checkpoint.source

    def kind_of(at: Placement) -> tuple:
        low_rank = jax.tree.map(np.shape, source.low_rank.get(at.key))
        return at.kind(source), at.stays_stored(source), at.asks(source), low_rank

    kinds = [[kind_of(at) for at in block.values()] for block in layout.blocks]
    for layer in {spec.blocks.index(block) for block in spec.blocks if block.shares}:
        kinds[layer].append((layer,))  # the first to leave a value stands alone, since a scan cannot add to its carry
    return stretches_of([(block, *kind) for block, kind in zip(spec.blocks, kinds, strict=True)])
