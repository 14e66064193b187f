"""The tokenizer and the chat templates that a bake trained with, as files and as a GGUF's metadata."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf

from jaxref.checkpoint.files import read_json
from jaxref.checkpoint.folders import Folder
from jaxref.checkpoint.locate import ModelName, locate
from jaxref.corpus.encoder import Encoder
from jaxref.errors import UnsupportedError
from jaxref.text.gguf_vocabulary import PREFIX
from jaxref.text.tekken import TEKKEN_FILE
from jaxref.text.tokenizer import TOKENIZER_FILE, UNREAD_VOCABULARIES
from jaxref.text.tokenizer_settings import GGUF_NAMES, GGUF_TEMPLATE, NAMED_TOKENS, TEMPLATE_FILES

SETTINGS_FILE = "tokenizer_config.json"
TOKENIZER_FILES = {TOKENIZER_FILE, TEKKEN_FILE, SETTINGS_FILE, "special_tokens_map.json", "chat_template.json"}
TOKENIZER_FILES |= {*UNREAD_VOCABULARIES, *TEMPLATE_FILES.values()}


def read_files(folder: Folder, names: Iterable[str]) -> dict[str, bytes]:
    files = {name: folder.find(name) for name in names}
    return {name: file.read(0, file.size).tobytes() for name, file in files.items() if file is not None}


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def tokenizer_files(encoder: Encoder, tokenizer: ModelName) -> dict[str, bytes]:
    """For an encoder that was given this `tokenizer`. They take the place of all the base's `TOKENIZER_FILES`."""
    location, backend = locate(tokenizer, headers_only=True), encoder.tokenizer.backend
    stated = None if location.is_gguf else location.folder.find(SETTINGS_FILE)
    settings = read_json(stated) if stated else {}
    settings = {key: value for key, value in settings.items() if key not in ("chat_template", "auto_map")}
    # Any other class may build a pipeline of its own around the vocabulary, or want files that are not written.
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    templates, tokens = _templates_and_tokens(encoder)
    settings |= {f"{name}_token": backend.id_to_token(token) for name, token in tokens.items()}
    settings |= encoder.chat_settings[1]
    files = {TOKENIZER_FILE: backend.to_str(), SETTINGS_FILE: json.dumps(settings, indent=2) + "\n"}
    for name, source in templates.items():
        files[TEMPLATE_FILES.get(name) or f"additional_chat_templates/{_plain(name)}.jinja"] = source
    return {name: text.encode() for name, text in files.items()}


def tokenizer_metadata(encoder: Encoder) -> dict[str, Any]:
    """Changes to the base's GGUF metadata, for the encoder's templates and special tokens. None removes a key."""
    base, (templates, tokens) = encoder.origin.settings, _templates_and_tokens(encoder)
    metadata: dict[str, Any] = {key: None for key in base if key.startswith(GGUF_TEMPLATE)}
    others = {_plain(name): source for name, source in templates.items() if name != "default"}
    metadata |= {GGUF_TEMPLATE: templates.get("default"), f"{GGUF_TEMPLATE}s": list(others)}
    metadata |= {f"{GGUF_TEMPLATE}.{name}": source for name, source in others.items()}
    if not (spellings := base.get(PREFIX + "tokens")):
        return metadata
    known = {name: token for name, token in tokens.items() if token < len(spellings)}
    metadata |= {f"{PREFIX}{GGUF_NAMES.get(name, name)}_token_id": token for name, token in known.items()}
    return metadata | {PREFIX + "add_bos_token": encoder.tokenizer.bos is not None} | _respelt(base, encoder)


def _respelt(metadata: dict[str, Any], encoder: Encoder) -> dict[str, Any]:
    """A tokenizer may give the base's spare tokens new names. Any other vocabulary needs llama.cpp's converter."""
    backend, spellings = encoder.tokenizer.backend, list(metadata[PREFIX + "tokens"])
    types = list(metadata.get(PREFIX + "token_type") or [int(gguf.TokenType.NORMAL)] * len(spellings))
    added = backend.get_added_tokens_decoder()
    for token, old in enumerate(spellings):
        # The converter writes spaces in some tokens for SentencePiece's mark.
        if (new := backend.id_to_token(token)) is None or new.replace("▁", " ") == old.replace("▁", " "):
            continue
        if token not in added or types[token] == gguf.TokenType.NORMAL:
            raise UnsupportedError(
                f"--tokenizer spells token {token} as {new!r}, and the base as {old!r}. A GGUF cannot be written with "
                "another vocabulary: bake the safetensors base, and convert the result"
            )
        kind = gguf.TokenType.CONTROL if added[token].special else gguf.TokenType.USER_DEFINED
        spellings[token], types[token] = new, int(kind)
    return (
        {} if spellings == metadata[PREFIX + "tokens"] else {PREFIX + "tokens": spellings, PREFIX + "token_type": types}
    )


def _templates_and_tokens(encoder: Encoder) -> tuple[dict[str, str], dict[str, int]]:
    """A template that comes from the base keeps the base's names for tokens, such as its `eos_token`."""
    templates, texts = encoder.chat_settings
    backend = encoder.tokenizer.backend
    tokens = {"bos": encoder.tokenizer.bos_token, "eos": encoder.tokenizer.eos_token}
    tokens |= {name: backend.token_to_id(texts[f"{name}_token"]) for name in NAMED_TOKENS if f"{name}_token" in texts}
    return templates, {name: token for name, token in tokens.items() if token is not None}


def _plain(name: str) -> str:
    """A template's name, fit to be part of a file's name or of a key."""
    return "".join(each if each.isascii() and each.isalnum() else "_" for each in name)
