"""A model's tokenizer, from `tokenizer.json` or from GGUF metadata."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tokenizers
from tokenizers.decoders import DecodeStream

from jaxref.checkpoint.files import CONFIG_LIMIT, JSON_LIMIT, File, read_json
from jaxref.checkpoint.gguf_file import open_gguf
from jaxref.checkpoint.gguf_tokenizer import build_tokenizer, special_ids
from jaxref.checkpoint.locate import ModelName, locate
from jaxref.checkpoint.opening import Checkpoint
from jaxref.errors import CheckpointError, InputError

TOKENIZER_FILE = "tokenizer.json"


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    bos: int | None  # if the tokenizer opens every text with one

    def encode(self, text: str, *, special: bool = True) -> np.ndarray:
        """Adds no token. Without `special`, markers such as <|im_start|> are read as plain text."""
        self.backend.encode_special_tokens = not special
        try:
            return np.array(self.backend.encode(text, add_special_tokens=False).ids, np.int32)
        except Exception as error:  # the library raises bare Exceptions
            raise InputError(f"the text cannot be tokenised: {error}") from None

    def decode(self, tokens: Sequence[int] | np.ndarray) -> str:
        return self.backend.decode([int(token) for token in tokens], skip_special_tokens=False)

    def continuation(self, prompt: Sequence[int] | np.ndarray) -> Callable[[int], str]:
        """A function from each next token to the text that it completes, which is empty in mid-character."""
        stream = DecodeStream([int(token) for token in prompt], skip_special_tokens=False)
        return lambda token: stream.step(self.backend, token) or ""


def load_tokenizer(model: ModelName) -> Tokenizer:
    """The tokenizer of a folder, a `tokenizer.json`, a GGUF file or a hub id. No weights are fetched."""
    location = locate(model, headers_only=True)
    if location.is_gguf:
        assert location.file
        return _from_gguf(open_gguf(location.folder, location.file)[0])
    named = location.file or ""
    names_tokenizer = named.endswith(".json") and not any(part in named for part in ("config", ".index."))
    return _from_json(location.folder.require(named if names_tokenizer else TOKENIZER_FILE))


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    if checkpoint.location.is_gguf:
        return bool(checkpoint.settings.get("tokenizer.ggml.tokens"))
    return checkpoint.location.folder.find(TOKENIZER_FILE) is not None


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.location.is_gguf:
        return _from_gguf(checkpoint.settings)
    if (file := checkpoint.location.folder.find(TOKENIZER_FILE)) is None:
        raise CheckpointError(
            f"{checkpoint.location.folder} has no {TOKENIZER_FILE}: name one with --tokenizer, or give ids as .npy"
        )
    return _from_json(file)


def end_tokens(checkpoint: Checkpoint) -> frozenset[int]:
    """The tokens that end a generation."""
    settings = checkpoint.settings
    if checkpoint.location.is_gguf:
        if has_tokenizer(checkpoint):
            return special_ids(settings)[1]
        return _ids(settings.get("tokenizer.ggml.eos_token_id"))
    generation = checkpoint.location.folder.find("generation_config.json")
    generation_settings = read_json(generation, limit=CONFIG_LIMIT) if generation else {}
    configs = [settings, settings.get("text_config") or {}, generation_settings]
    return frozenset().union(*(_ids(config.get("eos_token_id")) for config in configs))


def _ids(value: Any) -> frozenset[int]:
    return frozenset(token for token in (value if isinstance(value, list) else [value]) if type(token) is int)


def _from_gguf(metadata: dict[str, Any]) -> Tokenizer:
    return Tokenizer(build_tokenizer(metadata), special_ids(metadata)[0])


def _from_json(file: File) -> Tokenizer:
    if file.size > JSON_LIMIT:
        raise CheckpointError(f"{file.name} has {file.size} bytes, and the limit is {JSON_LIMIT}")
    data = file.read(0, file.size).tobytes()
    try:
        backend = tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
        backend.no_truncation()
        backend.no_padding()
        # As in transformers 5, the file's own post-processor decides whether there is a BOS.
        probe = backend.encode("a")
    except Exception as error:  # the library raises bare Exceptions
        raise CheckpointError(f"{file.name} is not a usable tokenizer: {error}") from None
    adds_bos = len(probe.ids) > 0 and probe.special_tokens_mask[0] == 1
    return Tokenizer(backend, probe.ids[0] if adds_bos else None)
