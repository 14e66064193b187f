"""A model's tokenizer, from `tokenizer.json`, from Mistral's `tekken.json` or from GGUF metadata."""

import functools
import json
import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tokenizers
from tokenizers.decoders import DecodeStream

from jaxref.checkpoint.files import CONFIG_LIMIT, JSON_LIMIT, File, read_json
from jaxref.checkpoint.folders import Folder
from jaxref.checkpoint.gguf_file import open_gguf
from jaxref.checkpoint.locate import Location, ModelName, locate
from jaxref.errors import CheckpointError, InputError
from jaxref.text.gguf_tokenizer import build_tokenizer, special_ids
from jaxref.text.tekken import TEKKEN_FILE, build_tekken
from jaxref.text.tokenizer_settings import NAMED_TOKENS, TEMPLATE_FILES, FolderSettings, GgufSettings

TOKENIZER_FILE = "tokenizer.json"
UNREAD_VOCABULARIES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
READ_FILES = (
    TOKENIZER_FILE, TEKKEN_FILE, "tokenizer_config.json", "special_tokens_map.json", "chat_template.json",
    *TEMPLATE_FILES.values(), "config.json", "generation_config.json",
)  # fmt: skip
_ID_LIMIT = 1 << 32  # `tokenizers` keeps ids in 32 bits

TokenIds = int | np.integer | Sequence[int] | np.ndarray


@dataclass(frozen=True)
class Tokenizer:
    """A model's tokenizer, as `load_tokenizer` gives it.

    Attributes:
        backend: The `tokenizers` library's object.
        bos: The id that opens every text, or None if the tokenizer adds none.
    """

    backend: tokenizers.Tokenizer
    bos: int | None
    _settings: FolderSettings | GgufSettings | None = field(default=None, repr=False, compare=False)

    @functools.cached_property
    def bos_token(self) -> int | None:
        """The vocabulary's BOS id, whether or not texts are opened with it. None if it has none."""
        return self._named("bos") if self.bos is None else self.bos

    @functools.cached_property
    def eos_token(self) -> int | None:
        """The vocabulary's EOS id, or None if it has none."""
        return self._named("eos")

    def _named(self, name: str) -> int | None:
        return self._settings.token(name, self.backend) if self._settings else None

    def encode(self, text: str, *, special: bool = True) -> np.ndarray:
        """Turns text into ids. It adds no token, not even `bos`.

        Args:
            text: The text.
            special: Read markers such as `<|im_start|>` as their tokens. If False, they are plain text.

        Returns:
            The ids, [time], as NumPy int32.
        """
        return np.array(encoding_of(self.backend, text, special).ids, np.int32)

    def decode(self, tokens: TokenIds) -> str:
        """Turns ids into text, markers included.

        Args:
            tokens: One id, or a sequence of them.
        """
        return self.backend.decode(_id_list(tokens), skip_special_tokens=False)

    def continuation(self, prompt: TokenIds) -> Callable[[int], str]:
        """Makes a decoder for tokens that come one at a time.

        Args:
            prompt: The ids that came before.

        Returns:
            A function from each next token to the text that it completes, which is empty in mid-character.
        """
        stream = DecodeStream(_id_list(prompt), skip_special_tokens=False)
        return lambda token: "".join(stream.step(self.backend, each) or "" for each in _id_list(token))


def encoding_of(backend: tokenizers.Tokenizer, text: str, special: bool, what: str = "text") -> tokenizers.Encoding:
    backend.encode_special_tokens = not special
    try:
        return backend.encode(text, add_special_tokens=False)
    except Exception as error:  # the library raises bare Exceptions
        raise InputError(f"the {what} cannot be tokenised: {error}") from None


def _id_list(tokens: Any) -> list[int]:
    """From Python's numbers and iterables, or any library's arrays."""
    values = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    values = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    ids = []
    for value in values:
        number = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(number, list) and len(number) == 1:  # a row of a column of ids
            (number,) = number
        if not isinstance(number, int | float) or not 0 <= number < _ID_LIMIT or number % 1:
            raise InputError(f"expected a token id or one sequence of them, and found {reprlib.repr(number)}")
        ids.append(int(number))
    return ids


def load_tokenizer(model: ModelName) -> Tokenizer:
    """From a folder, a `tokenizer.json` or `tekken.json`, a GGUF file or a hub id. It fetches no weight."""
    location = locate(model, headers_only=True)
    if location.is_gguf:
        assert location.file
        return _from_gguf(open_gguf(location.folder, location.file)[0])
    named = location.file or ""
    names_tokenizer = named.endswith(".json") and not any(part in named for part in ("config", ".index."))
    file = location.folder.require(named) if names_tokenizer else _tokenizer_file(location.folder)
    if file is None:
        _refuse_other_vocabulary(location.folder)
    return _from_json(file or location.folder.require(TOKENIZER_FILE), location.folder)


def has_tokenizer(config: dict[str, Any], location: Location, laid_over: Sequence[Folder]) -> bool:
    if any(map(_tokenizer_file, laid_over)):
        return True
    if location.is_gguf:
        return bool(config.get("tokenizer.ggml.tokens"))
    return _tokenizer_file(location.folder) is not None


def tokenizer_of(config: dict[str, Any], location: Location, laid_over: Sequence[Folder]) -> Tokenizer:
    """The files in an adapter's or a skill's folder come before the base's."""
    is_gguf, base = location.is_gguf, location.folder
    settings: FolderSettings | GgufSettings = GgufSettings(config) if is_gguf else FolderSettings(base)
    file, home = None, base
    for folder in laid_over:
        settings = FolderSettings(folder, below=settings)
        if own := _tokenizer_file(folder):
            file, home = own, folder
        else:
            _require_same_vocabulary(folder, home)
    if file is None and not is_gguf and (file := _tokenizer_file(base)) is None:
        _refuse_other_vocabulary(base)
        raise CheckpointError(f"{base} has no {TOKENIZER_FILE}: name one with --tokenizer, or give ids as .npy")
    tokenizer = _from_json(file, home) if file else _from_gguf(config)
    if laid_over and isinstance(settings, FolderSettings):
        settings.add_tokens(tokenizer.backend)
    return replace(tokenizer, _settings=settings)


def _refuse_other_vocabulary(folder: Folder) -> None:
    """These files leave the rules to a tokenizer class, which for some releases is code that comes with them."""
    for name in ("tokenizer.model", "vocab.json"):
        if folder.has(name):
            raise CheckpointError(
                f"{folder} has no {TOKENIZER_FILE}, and its {name} is not read. transformers writes one with "
                "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER): name that folder, or a GGUF file of "
                "the model, with --tokenizer"
            )


def _require_same_vocabulary(folder: Folder, below: Folder) -> None:
    for name in UNREAD_VOCABULARIES:
        if (own := folder.find(name)) and (other := below.find(name)):
            read = read_json if name.endswith(".json") else lambda file: file.read(0, file.size).tobytes()
            if read(own) != read(other):
                raise CheckpointError(
                    f"{own.name} differs from the base's, and only a {TOKENIZER_FILE} is read: save one beside it"
                )


def end_tokens(config: dict[str, Any], location: Location, laid_over: Sequence[Folder]) -> frozenset[int]:
    """The tokens that end a generation."""
    return _end_tokens(location, config).union(*(_end_tokens(Location(folder), {}) for folder in laid_over))


def load_end_tokens(model: ModelName) -> frozenset[int]:
    """For whatever `load_tokenizer` takes. The model is not opened, and may be one that would be refused."""
    location = locate(model, headers_only=True)
    if location.is_gguf:
        assert location.file
        return _end_tokens(location, open_gguf(location.folder, location.file)[0])
    config = location.folder.find(location.config_name)
    return _end_tokens(location, read_json(config, limit=JSON_LIMIT) if config else {})


def _end_tokens(location: Location, settings: dict[str, Any]) -> frozenset[int]:
    if location.is_gguf:
        if settings.get("tokenizer.ggml.tokens"):
            return special_ids(settings)[1]
        return _ids(settings.get("tokenizer.ggml.eos_token_id"))
    generation = location.folder.find("generation_config.json")
    generation_settings = read_json(generation, limit=CONFIG_LIMIT) if generation else {}
    configs = [settings, settings.get("text_config") or {}, generation_settings]
    return frozenset().union(*(_ids(config.get("eos_token_id")) for config in configs))


def _ids(value: Any) -> frozenset[int]:
    return frozenset(token for token in (value if isinstance(value, list) else [value]) if type(token) is int)


def _from_gguf(metadata: dict[str, Any]) -> Tokenizer:
    return Tokenizer(build_tokenizer(metadata), special_ids(metadata)[0], GgufSettings(metadata))


def _from_json(file: File, folder: Folder) -> Tokenizer:
    if file.size > JSON_LIMIT:
        raise CheckpointError(f"{file.name} has {file.size} bytes, and the limit is {JSON_LIMIT}")
    data = file.read(0, file.size).tobytes()
    if b'"token_bytes"' in data and b'"default_vocab_size"' in data:
        backend = build_tekken(read_json(file), file.name)
        return Tokenizer(backend, backend.token_to_id("<s>"), FolderSettings(folder))
    try:
        backend = tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
        backend.no_truncation()
        backend.no_padding()
        # As in transformers 5, the file's own post-processor decides whether BOS is added.
        # It ignores the `add_bos_token` of tokenizer_config.json.
        probe = backend.encode("a")
    except Exception as error:  # the library raises bare Exceptions
        raise CheckpointError(f"{file.name} is not a usable tokenizer: {error}") from None
    opens = probe.ids and probe.special_tokens_mask[0] == 1
    (settings := FolderSettings(folder)).add_tokens(backend)
    return Tokenizer(backend, probe.ids[0] if opens else None, settings)


def _tokenizer_file(folder: Folder) -> File | None:
    return folder.find(TOKENIZER_FILE) or folder.find(TEKKEN_FILE)


def chat_settings(tokenizer: Tokenizer) -> tuple[dict[str, str], dict[str, str]]:
    """Its chat templates by name, and the texts of the tokens that they may ask for, such as `bos_token`."""
    if not (settings := tokenizer._settings) or not (templates := settings.templates()):
        return {}, {}
    ids = {name: tokenizer._named(name) for name in NAMED_TOKENS} | {"bos": tokenizer.bos_token}
    texts = {name: tokenizer.backend.id_to_token(token) for name, token in ids.items() if token is not None}
    return templates, {f"{name}_token": text for name, text in texts.items() if text is not None} | settings.variables()
