"""What goes with a vocabulary: the tokens that it calls BOS and EOS, and its chat templates."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import tokenizers

from jaxref.checkpoint.files import CONFIG_LIMIT, read_json
from jaxref.checkpoint.folders import Folder
from jaxref.errors import CheckpointError
from jaxref.text.gguf_tokenizer import bos_token

NAMED_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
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
        for settings in (self._stated(), self._read("special_tokens_map.json")):
            if f"{name}_token" in settings:
                return backend.token_to_id(text) if (text := _text(settings[f"{name}_token"])) else None
        if self.below:
            return self.below.token(name, backend)
        config = read_json(found, limit=CONFIG_LIMIT) if (found := self.folder.find("config.json")) else {}
        stated = (
            part.get(f"{name}_token_id") for part in (config.get("text_config"), config) if isinstance(part, dict)
        )
        firsts = (token[0] if isinstance(token, list) and token else token for token in stated)
        return next((token for token in firsts if type(token) is int and token >= 0), None)

    def variables(self) -> dict[str, str]:
        """The special tokens that have a name, such as `image_token`. transformers gives a template all of them."""
        own = {name: _text(token) for name, token in self._named().items()}
        return (self.below.variables() if self.below else {}) | own

    def add_tokens(self, backend: tokenizers.Tokenizer) -> None:
        """Those that only the settings list, in the order in which transformers numbers them."""
        stated, named = self._stated(), self._named()
        unnamed = stated.get("extra_special_tokens") or stated.get("additional_special_tokens")
        special = [*named.values(), *(unnamed if isinstance(unnamed, list) else [])]
        known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        try:
            if (numbered := stated.get("added_tokens_decoder")) is None:
                older = self._read("added_tokens.json").items()
                flags = {_text(token): {"special": True} for token in special}
                numbered = {at: {"content": text, **flags.get(text, {})} for text, at in older if text not in known}
            for number, described in sorted((int(number), each) for number, each in numbered.items()):
                is_special = described.get("special") or _text(described) in map(_text, named.values())
                token = _added(described, special=is_special)
                held = known.get(token.content)
                if held is None or any(getattr(held, flag) != described[flag] for flag in described.keys() & FLAGS):
                    backend.add_tokens([token])
                if held is None and (found := backend.token_to_id(token.content)) != number:
                    raise CheckpointError(
                        f"the tokenizer's settings in {self.folder} give {token.content!r} the id {number}, "
                        f"and by its tokenizer.json it would be {found}"
                    )
                known[token.content] = token
            backend.add_tokens([_added(each, special=True) for each in special if _text(each) not in {"", *known}])
        except (TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(f"the added tokens of {self.folder} cannot be read: {error}") from None

    def _stated(self) -> dict[str, Any]:
        """As in transformers, the older file counts only where the newer one lists no added tokens."""
        config = self._read("tokenizer_config.json")
        return config if "added_tokens_decoder" in config else config | self._read("special_tokens_map.json")

    def _named(self) -> dict[str, Any]:
        stated = self._stated()
        named: dict[str, Any] = dict.fromkeys(f"{name}_token" for name in NAMED_TOKENS)  # these are numbered first
        named |= {name: token for name, token in stated.items() if name.endswith("_token")}
        named |= extra if isinstance(extra := stated.get("extra_special_tokens"), dict) else {}
        return {name: token for name, token in named.items() if _text(token)}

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

    def variables(self) -> dict[str, str]:
        return {}

    def templates(self) -> dict[str, str]:
        keys = [key for key in self.metadata if key == GGUF_TEMPLATE or key.startswith(f"{GGUF_TEMPLATE}.")]
        named = {key[len(GGUF_TEMPLATE) + 1 :] or "default": self.metadata[key] for key in keys}
        return _checked(named, "the GGUF file")


def _text(token: Any) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _added(token: Any, *, special: bool) -> tokenizers.AddedToken:
    flags = {flag: token[flag] for flag in FLAGS if isinstance(token, dict) and flag in token}
    return tokenizers.AddedToken(_text(token), **{"normalized": not special} | flags | {"special": bool(special)})


def _checked(templates: dict[str, Any], place: str) -> dict[str, str]:
    if not all(isinstance(text, str) and len(text) <= LONGEST_TEMPLATE for text in templates.values()):
        raise CheckpointError(f"the chat template of {place} should be text of at most {LONGEST_TEMPLATE} characters")
    return templates
