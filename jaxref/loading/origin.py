"""Where a model came from: its config, what the user changed in that, and its tokenizer."""

import functools
import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import Any

from jaxref.checkpoint.files import JSON_LIMIT
from jaxref.checkpoint.folders import Folder, LocalFolder, MemoryFolder
from jaxref.checkpoint.locate import Location
from jaxref.errors import JaxrefError
from jaxref.text.tokenizer import READ_FILES, Tokenizer, end_tokens, has_tokenizer, tokenizer_of
from jaxref.text.tokenizer_settings import NAMED_TOKENS


@dataclass(frozen=True, eq=False)
class Origin:
    """A static field of `Model`. Only if two have one tokenizer and end tokens are they equal, for `jit` to swap."""

    name: str = "a Model in memory"
    location: Location = field(default_factory=lambda: Location(MemoryFolder()))
    settings: dict[str, Any] = field(default_factory=dict)  # config.json, or GGUF's metadata, after the overrides
    overrides: dict[str, Any] = field(default_factory=dict)
    ignored_keys: tuple[str, ...] = ()
    skill: str | None = None
    adapter: str | None = None
    laid_over: tuple[Folder, ...] = ()  # of those two, whose tokenizer files prevail. The last is on top

    _kept: tuple[Location, tuple[Folder, ...]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        """A local folder may be saved over, or removed, while its model lives on. A commit on the hub stays."""

        def kept(folder: Folder) -> Folder:
            return MemoryFolder(folder, READ_FILES) if isinstance(folder, LocalFolder) else folder

        base = self.location if self.location.is_gguf else replace(self.location, folder=kept(self.location.folder))
        object.__setattr__(self, "_kept", (base, tuple(map(kept, self.laid_over))))

    @property
    def folders(self) -> tuple[Folder, ...]:
        """The base's and those laid over it, with their tokenizer files as they were when it was opened."""
        return self._kept[0].folder, *self._kept[1]

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.settings, *self._kept)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return tokenizer_of(self.settings, *self._kept)

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        return end_tokens(self.settings, *self._kept)

    def changes(self) -> dict[str, Any]:
        """What the user changed in the settings, as results and records state it."""
        return {"overrides": dict(sorted(self.overrides.items())), "ignored_keys": sorted(set(self.ignored_keys))}

    @functools.cached_property
    def _tokenizer_digest(self) -> str:
        base, laid_over = self._kept
        digest, named = hashlib.sha256(), set[str]()
        try:
            digest.update(repr(sorted(self.end_tokens)).encode())
            if not self.has_tokenizer:
                return digest.hexdigest()
            for folder in (*[base.folder] * (not base.is_gguf), *laid_over):
                for name in READ_FILES:
                    if name not in ("config.json", "generation_config.json") and (file := folder.find(name)):
                        data = file.read(0, min(file.size, JSON_LIMIT)).tobytes()
                        digest.update(f"{name} {file.size}".encode() + data)
                        if name in ("tokenizer_config.json", "special_tokens_map.json"):
                            named.update(each for each in NAMED_TOKENS if f'"{each}_token"'.encode() in data)
        except JaxrefError as error:
            return str(error)
        # The settings hold a GGUF's tokenizer, and say which tokens are special where a tokenizer's files do not.
        starts = "tokenizer.", *(f"{name}_token_id" for name in NAMED_TOKENS if name not in named)
        for section in (self.settings, self.settings.get("text_config") or {}):
            stated = {key: value for key, value in section.items() if key.startswith(starts)}
            digest.update(json.dumps(stated, sort_keys=True, default=lambda array: array.tolist()).encode())
        return digest.hexdigest()

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Origin) and self._tokenizer_digest == other._tokenizer_digest)

    def __hash__(self) -> int:
        return 0  # so that nothing is digested, or fetched, until two loads meet
