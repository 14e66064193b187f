"""How much memory there is, and how much of it is free."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import jax

SYSTEM = Path("/")
# For each version of control groups: their folder, its files of the limit and the usage, and the prefix of its figures.
CONTROL_GROUPS = (
    ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class Memory(NamedTuple):
    size: int
    free: int


def device_memory() -> Memory:
    return accelerator_memory() or host_memory()


def accelerator_memory() -> Memory | None:
    """What JAX may take of the first device's. None if that does not tell, as a CPU does not."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return Memory(limit, limit - stats.get("bytes_in_use", 0)) if (limit := stats.get("bytes_limit")) else None


def host_memory() -> Memory:
    """The machine's, within the limits of any container or job. Cached files count as free."""
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    available = _number(SYSTEM / "proc/meminfo", "MemAvailable:")
    limits = [Memory(size, size if available is None else available << 10)]
    own = re.findall(r"^\d+:(?:memory)?:/(.*)$", _text(SYSTEM / "proc/self/cgroup"), re.MULTILINE)
    groups = {Path(), *(each for path in map(Path, own) for each in (path, *path.parents))}
    for root, limit_file, usage_file, prefix in CONTROL_GROUPS:
        for folder in (SYSTEM / root / group for group in groups):
            if limit := _number(folder / limit_file):
                cached = (_number(folder / "memory.stat", f"{prefix}{kind}_file ") for kind in ("active", "inactive"))
                used = (_number(folder / usage_file) or 0) - sum(filter(None, cached))
                limits.append(Memory(limit, max(limit - used, 0)))
    return Memory(*map(min, zip(*limits, strict=True)))


def _number(path: Path, label: str = "") -> int | None:
    found = re.search(rf"^{label}\s*(\d+)", _text(path), re.MULTILINE)
    return int(found[1]) if found else None


def _text(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""
