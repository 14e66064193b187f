"""The byte budget: how much tensor data may be kept, and how a model that does not fit is cut up."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from jaxref.checkpoint.source import Source
from jaxref.errors import InputError
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.layout import Layout
from jaxref.loading.placement import Placement

DEFAULT_BUDGET = 16 << 30
SHARE_OF_MEMORY = 0.7  # the rest is for activations and states
LARGEST_SLICE = 256 << 20
# One slice is in use while the next is read, and reading can hold its pieces, their join and a rearranged copy.
SLICES_AT_ONCE = 6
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
    return min(DEFAULT_BUDGET, usable_memory())


def usable_memory() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    container = Path("/sys/fs/cgroup/memory.max")
    if os.access(container, os.R_OK) and (limit := container.read_text().strip()).isdecimal():
        limits.append(int(limit))
    if device_limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        limits.append(device_limit)
    return int(SHARE_OF_MEMORY * min(limits))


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


@dataclass(frozen=True)
class StreamingPlan:
    kept_layers: int  # the first few blocks stay in memory
    slice_bytes: int  # of experts, or of the head's rows
    read_ahead: bool


def plan_streaming(layout: Layout, source: Source, budget: int) -> StreamingPlan:
    """Whatever the budget, a run holds one block's trunk with one expert, or a few rows of the head."""
    trunk = largest_trunk(layout, source)
    read_ahead = 3 * trunk <= budget
    spare = max(0, budget - (3 if read_ahead else 1) * trunk)
    slice_bytes = min(spare // SLICES_AT_ONCE, LARGEST_SLICE)
    sizes = np.cumsum([held_bytes(block, source) for block in layout.blocks])
    return StreamingPlan(int((sizes <= spare - SLICES_AT_ONCE * slice_bytes).sum()), slice_bytes, read_ahead)
