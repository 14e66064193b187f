"""What it takes to describe a drafter that has a checkpoint of its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxref.architectures import Settings
from jaxref.checkpoint.source import Source
from jaxref.drafter import Drafter
from jaxref.errors import CheckpointError
from jaxref.spec import Spec


@dataclass(frozen=True)
class Separate:
    name: str
    recognises: Callable[[dict[str, Any]], bool]  # a config, or GGUF's metadata
    describe: Callable[[Settings, Spec, Source], Drafter]  # for a target
    tables: tuple[str, ...]  # tensors that are part of the description, and no weights
    tables_of: Callable[[Drafter], dict[str, np.ndarray]]  # those that a new checkpoint must have
    defaults: Mapping[str, Any] = field(default_factory=dict)


def require_size(settings: Settings, key: str, size: int, default: int | None = None) -> None:
    if (found := settings.whole(key, default)) != size:
        raise CheckpointError(
            f"{settings.origin} is a drafter for another model: its {settings.name(key)} is {found}, and this target "
            f"needs {size}"
        )


def token_ids(source: Source, name: str, count: int, vocab: int, added: Any = 0) -> np.ndarray:
    """A table of different tokens. A checkpoint that is yet to be written, and has no tensors, gets a random one."""
    if not source.tensors:
        return np.random.default_rng(0).permutation(vocab)[:count]
    if (info := source.info(name)).shape != (count,) or info.kind not in ("I32", "I64"):
        raise CheckpointError(f"the tensor {name!r} should be {count} whole numbers, but is {info.kind} {info.shape}")
    ids = source.read(name).astype(np.int64) + added
    if ids.min() < 0 or ids.max() >= vocab or len(np.unique(ids)) < count:
        raise CheckpointError(f"the tensor {name!r} should lead to {count} different tokens of the target's {vocab}")
    return ids
