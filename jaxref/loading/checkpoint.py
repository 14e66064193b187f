"""A model that has been opened."""

from dataclasses import dataclass, field
from typing import Any

from jaxref.checkpoint.folders import Folder
from jaxref.checkpoint.locate import Location
from jaxref.checkpoint.source import Source
from jaxref.spec import Spec


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    settings: dict[str, Any]  # config.json, or GGUF's metadata, after the overrides
    spec: Spec
    source: Source
    overrides: dict[str, Any] = field(default_factory=dict)
    ignored_keys: tuple[str, ...] = ()
    adapter: str | None = None  # the name of the one that is applied
    laid_over: tuple[Folder, ...] = ()  # of a skill and an adapter, whose tokenizer files prevail. The last is on top
