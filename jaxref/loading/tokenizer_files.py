"""The files that go beside a model's weights: its tokenizer, its chat templates and its settings for generation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers

from jaxref.checkpoint.writing import as_json, read_files
from jaxref.loading.origin import Origin
from jaxref.text.tekken import TEKKEN_FILE
from jaxref.text.tokenizer import TOKENIZER_FILE, UNREAD_VOCABULARIES, Tokenizer, chat_settings
from jaxref.text.tokenizer_settings import TEMPLATE_FILES

# The files that go with a model's config and weights.
COMPANIONS = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json", "vocab.json",
    "merges.txt", "tokenizer.model", "added_tokens.json", "chat_template.jinja", "chat_template.json",
    "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json", "tekken.json",
)  # fmt: skip
SETTINGS_FILE = "tokenizer_config.json"
TOKENIZER_FILES = {TOKENIZER_FILE, TEKKEN_FILE, SETTINGS_FILE, "special_tokens_map.json", "chat_template.json"}
TOKENIZER_FILES |= {*UNREAD_VOCABULARIES, *TEMPLATE_FILES.values()}
BESIDE_WEIGHTS = (*COMPANIONS, *TEMPLATE_FILES.values())


@dataclass(frozen=True)
class Vocabulary:
    """What a new checkpoint needs of a tokenizer."""

    size: int
    tokens: dict[str, int | None]  # by their keys in a config, such as "bos_token_id"
    files: dict[str, bytes]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Vocabulary":
        backend, (templates, texts) = tokenizer.backend, chat_settings(tokenizer)
        ids = {"bos_token": tokenizer.bos_token, "eos_token": tokenizer.eos_token}
        texts |= {name: text for name, at in ids.items() if at is not None and (text := backend.id_to_token(at))}
        tokens = {f"{name}_id": token for name, token in ids.items()} | {"pad_token_id": None}
        return cls(max(backend.get_vocab().values()) + 1, tokens, files_of(backend, texts, templates))


def files_of(
    backend: tokenizers.Tokenizer, settings: Mapping[str, Any], templates: Mapping[str, str]
) -> dict[str, bytes]:
    # Any other class may build a pipeline of its own around the vocabulary, or want files that are not written.
    settings = {**settings, "tokenizer_class": "PreTrainedTokenizerFast"}
    files = {TOKENIZER_FILE: backend.to_str().encode(), SETTINGS_FILE: as_json(settings)}
    for name, source in templates.items():
        files[TEMPLATE_FILES.get(name) or f"additional_chat_templates/{plain_name(name)}.jinja"] = source.encode()
    return files


def companions_of(origin: Origin, tokenizer: Mapping[str, bytes] | None = None) -> dict[str, bytes]:
    """The files of another `tokenizer`, or of an adapter's own, take the place of the base's."""
    base, *laid_over = (read_files(folder, BESIDE_WEIGHTS) for folder in origin.folders)
    if not tokenizer and origin.has_tokenizer and any(TOKENIZER_FILES.intersection(own) for own in laid_over):
        tokenizer = Vocabulary.of(origin.tokenizer).files
    files = {name: content for own in (base, *laid_over) for name, content in own.items()}
    return {name: each for name, each in files.items() if not (tokenizer and name in TOKENIZER_FILES)} | dict(
        tokenizer or {}
    )


def plain_name(name: str) -> str:
    """A template's name, fit to be part of a file's name or of a key."""
    return "".join(each if each.isascii() and each.isalnum() else "_" for each in name)
