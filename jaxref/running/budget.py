"""The byte budget: how much tensor data may be kept, and how a model that does not fit is cut up."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jaxref.checkpoint.source import Source
from jaxref.errors import InputError
from jaxref.hooks.sites import Holds
from jaxref.kernels.tiles import bucket, tiles
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.layout import Layout
from jaxref.loading.placement import Placement
from jaxref.running.memory import accelerator_memory, device_memory
from jaxref.spec import Spec
from jaxref.state import state_shapes

SHARE_OF_MEMORY = 0.7  # the rest is for activations and states
SHARE_OF_FREE = 0.8  # where other models or programs hold much of it
LARGEST_SLICE = 256 << 20
# One slice is in use while the next is read, and reading can hold its pieces, their join and a rearranged copy.
SLICES_AT_ONCE = 6
WITH_READ_AHEAD = 3  # blocks: one in use, and the next as it is read and as it is arranged
HOST_BATCH_BYTES = 1 << 30  # for the rows of one batch, on a device that does not tell its size
SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?\s*")
PREFIXES = {"k": 1, "m": 2, "g": 3, "t": 4}  # powers of 1,000, or with an "i" of 1,024


def parse_bytes(size: int | str) -> int:
    """A number of bytes, or text such as "2GiB" or "500 MB"."""
    if isinstance(size, int | np.integer) and not isinstance(size, bool) and size >= 0:
        return int(size)
    if isinstance(size, str) and (found := SIZE.fullmatch(size.lower())):
        number, prefix, binary = found.groups()
        return int(float(number) * (1024 if binary else 1000) ** PREFIXES.get(prefix, 0))
    raise InputError(f"a budget is a number of bytes, or a size such as 2GiB or 500MB; not {size!r}")


def default_budget() -> int:
    return min(usable_memory(), int(SHARE_OF_FREE * device_memory().free))


def usable_memory() -> int:
    return int(SHARE_OF_MEMORY * device_memory().size)


def held_bytes(placements: Mapping[str, Placement], source: Source) -> int:
    return sum(placement.held_bytes(source) for placement in placements.values())


def model_bytes(layout: Layout, source: Source) -> int:
    return sum(held_bytes(part, source) for part in map(layout.of, layout.places))


def fits(checkpoint: Checkpoint, budget: int | None) -> bool:
    return model_bytes(checkpoint.layout, checkpoint.source) <= (default_budget() if budget is None else budget)


def _blocks(layout: Layout) -> list[dict[str, Placement]]:
    return [*layout.blocks, *layout.towers.values()]


def largest_trunk(layout: Layout, source: Source) -> int:
    """The most that must be held at once: a block, less what can be read in slices."""
    trunks = ({role: at for role, at in block.items() if not at.declared.sliced} for block in _blocks(layout))
    return max(held_bytes(trunk, source) for trunk in trunks)


def least_budget(layout: Layout, source: Source) -> int:
    """The smallest budget that a run can keep to: the largest trunk, with one expert."""
    stacks = [[at for at in block.values() if at.declared.sliced and at.shape[0]] for block in _blocks(layout)]
    one_expert = max(sum(at.held_bytes(source) // at.shape[0] for at in stack) for stack in stacks)
    return largest_trunk(layout, source) + one_expert


def is_stack(at: Placement) -> bool:
    """Of experts, and not a table, of which even many tokens need little."""
    return at.declared.sliced and len(at.shape) > 2


@dataclass(frozen=True)
class StreamingPlan:
    kept_layers: int  # the first few blocks stay in memory
    slice_bytes: int  # of experts, or of the head's rows
    trunks: int  # that may be held at once, of which one is read ahead
    blocks: int  # the same, with all their experts. It is 0 if not even one fits
    whole_head: bool  # whether the head fits, in the blocks' stead


def plan_streaming(checkpoint: Checkpoint, budget: int) -> StreamingPlan:
    """Whatever the budget, a run holds one block's trunk with one expert, or a few rows of the head."""
    layout, source = checkpoint.layout, checkpoint.source
    trunk, head = largest_trunk(layout, source), layout.outer[checkpoint.spec.head.role].held_bytes(source)
    block = max(
        sum(at.held_bytes(source) for at in each.values() if is_stack(at) or not at.declared.sliced)
        for each in _blocks(layout)
    )
    trunks, blocks = (WITH_READ_AHEAD if WITH_READ_AHEAD * size <= budget else 1 for size in (trunk, block))
    blocks *= block <= budget
    slice_bytes = min(max(0, budget - trunks * trunk) // SLICES_AT_ONCE, LARGEST_SLICE)
    working = max(trunks * trunk + SLICES_AT_ONCE * slice_bytes, blocks * block, head * (head <= budget))
    sizes = np.cumsum([held_bytes(each, source) for each in layout.blocks])
    return StreamingPlan(int((sizes <= budget - working).sum()), slice_bytes, trunks, blocks, head <= budget)


def state_elements(spec: Spec, capacity: int) -> int:
    return sum(math.prod(shape) for block in state_shapes(spec, 1, capacity) for shape in block)


def activation_elements(spec: Spec, tokens: int) -> int:
    """An estimate: the output of every projection of the widest block, twice over."""

    def outputs(layer: int) -> int:
        products = (site for site in spec.sites_of(layer).values() if site.holds is Holds.PRODUCT)
        return sum(math.prod(size or 1 for _, size in site.axes) for site in products)

    return 2 * tokens * max(map(outputs, range(spec.layers)))


def rows_that_fit(spec: Spec, time: int, capacity: int = 0, tokens: int = 0) -> int:
    """For one device: enough rows of `time` tokens to keep it busy, or to make `tokens`, if they fit by the weights.

    It goes by the device's size and not by what is free, so that every host reaches the same number.
    """
    row_bytes = 8 * (activation_elements(spec, bucket(time)) + state_elements(spec, capacity))
    return max(1, min(max(tiles().tokens, tokens) // bucket(time), room_for_rows() // row_bytes))


def room_for_rows() -> int:
    memory = accelerator_memory()
    return int((1 - SHARE_OF_MEMORY) / 2 * memory.size) if memory else HOST_BATCH_BYTES
