"""What goes with a vocabulary: the tokens that it calls BOS and EOS, and its chat templates. Read only when asked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import tokenizers

from jaxref.checkpoint.files import CONFIG_LIMIT, read_json
from jaxref.checkpoint.folders import Folder
from jaxref.errors import CheckpointError
from jaxref.text.gguf_tokenizer import bos_token

NAMED_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
LONGEST_TEMPLATE = 1 << 20
GGUF_NAMES = {"unk": "unknown", "sep": "seperator", "pad": "padding"}
GGUF_TEMPLATE = "tokenizer.chat_template"


@dataclass(frozen=True)
class FolderSettings:
    """An adapter's folder leaves what it does not say to its base's settings, which lie `below`."""

    folder: Folder
    below: "FolderSettings | GgufSettings | None" = None
    _files: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def token(self, name: str, backend: tokenizers.Tokenizer) -> int | None:
        """The tokenizer's settings come before the model's, also when they say that there is no such token."""
        for file in ("tokenizer_config.json", "special_tokens_map.json"):
            if f"{name}_token" in (settings := self._read(file)):
                text = settings[f"{name}_token"]
                text = text.get("content") if isinstance(text, dict) else text
                return backend.token_to_id(text) if isinstance(text, str) else None
        if self.below:
            return self.below.token(name, backend)
        config = read_json(found, limit=CONFIG_LIMIT) if (found := self.folder.find("config.json")) else {}
        stated = (
            part.get(f"{name}_token_id") for part in (config.get("text_config"), config) if isinstance(part, dict)
        )
        firsts = (token[0] if isinstance(token, list) and token else token for token in stated)
        return next((token for token in firsts if type(token) is int and token >= 0), None)

    def templates(self) -> dict[str, str]:
        """A template's own file comes before the settings, as in transformers."""
        if self.folder.find(TEMPLATE_FILES["default"]):
            return {name: text for name, file in TEMPLATE_FILES.items() if (text := self._template_in(file))}
        for file in ("tokenizer_config.json", "chat_template.json"):
            if stated := self._read(file).get("chat_template"):
                if isinstance(stated, list) and all(isinstance(each, dict) for each in stated):
                    stated = {str(each.get("name")): each.get("template") for each in stated}
                return _checked(stated if isinstance(stated, dict) else {"default": stated}, f"{self.folder}/{file}")
        return self.below.templates() if self.below else {}

    def _read(self, name: str) -> dict[str, Any]:
        if name not in self._files:
            self._files[name] = read_json(file) if (file := self.folder.find(name)) else {}
        return self._files[name]

    def _template_in(self, name: str) -> str | None:
        if (file := self.folder.find(name)) is None:
            return None
        if file.size > LONGEST_TEMPLATE:
            raise CheckpointError(f"{file.name} has {file.size} bytes, and the limit is {LONGEST_TEMPLATE}")
        try:
            return file.read(0, file.size).tobytes().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{file.name} is not UTF-8, at byte {error.start}") from None


@dataclass(frozen=True)
class GgufSettings:
    metadata: Mapping[str, Any]

    def token(self, name: str, backend: tokenizers.Tokenizer) -> int | None:
        if name == "bos":
            return bos_token(self.metadata)
        stated = self.metadata.get(f"tokenizer.ggml.{GGUF_NAMES.get(name, name)}_token_id")
        return stated if type(stated) is int and 0 <= stated < backend.get_vocab_size() else None

    def templates(self) -> dict[str, str]:
        keys = [key for key in self.metadata if key == GGUF_TEMPLATE or key.startswith(f"{GGUF_TEMPLATE}.")]
        named = {key[len(GGUF_TEMPLATE) + 1 :] or "default": self.metadata[key] for key in keys}
        return _checked(named, "the GGUF file")


def _checked(templates: dict[str, Any], place: str) -> dict[str, str]:
    if not all(isinstance(text, str) and len(text) <= LONGEST_TEMPLATE for text in templates.values()):
        raise CheckpointError(f"the chat template of {place} should be text of at most {LONGEST_TEMPLATE} characters")
    return templates
