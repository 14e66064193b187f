"""The tokenizer and the chat templates that a bake trained with, as files and as a GGUF's metadata."""

from typing import Any

import gguf

from jaxref.checkpoint.files import read_json
from jaxref.checkpoint.locate import ModelName, locate
from jaxref.corpus.encoder import Encoder
from jaxref.errors import UnsupportedError
from jaxref.loading.tokenizer_files import SETTINGS_FILE, files_of, plain_name
from jaxref.text.gguf_vocabulary import PREFIX
from jaxref.text.tokenizer_settings import GGUF_NAMES, GGUF_TEMPLATE, NAMED_TOKENS


def tokenizer_files(encoder: Encoder, tokenizer: ModelName) -> dict[str, bytes]:
    """For an encoder that was given this `tokenizer`. They take the place of all the base's `TOKENIZER_FILES`."""
    location, backend = locate(tokenizer, headers_only=True), encoder.tokenizer.backend
    stated = None if location.is_gguf else location.folder.find(SETTINGS_FILE)
    settings = read_json(stated) if stated else {}
    settings = {key: value for key, value in settings.items() if key not in ("chat_template", "auto_map")}
    templates, tokens = _templates_and_tokens(encoder)
    settings |= {f"{name}_token": backend.id_to_token(token) for name, token in tokens.items()}
    settings |= encoder.chat_settings[1]
    return files_of(backend, settings, templates)


def tokenizer_metadata(encoder: Encoder) -> dict[str, Any]:
    """Changes to the base's GGUF metadata, for the encoder's templates and special tokens. None removes a key."""
    base, (templates, tokens) = encoder.origin.settings, _templates_and_tokens(encoder)
    metadata: dict[str, Any] = {key: None for key in base if key.startswith(GGUF_TEMPLATE)}
    others = {plain_name(name): source for name, source in templates.items() if name != "default"}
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
