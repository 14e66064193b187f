"""The bytes of each token, and the tokens that a server may mean by a name."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable

from jaxref.corpus.encoder import Encoder
from jaxref.diagnosis.servers.replies import Name
from jaxref.errors import InputError
from jaxref.text.tekken import byte_spelling
from jaxref.text.tokenizer import Tokenizer

# transformers may take away the space before these as it decodes.
TIDIED = re.compile(r" (?=[.?!,]|n't|'[ms]|'[vr]e)")
LOST = "\ufffd"
BYTE_OF = {character: byte for byte, character in byte_spelling().items()}


class Spelling:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    @property
    def tokenizer(self) -> Tokenizer:
        if (tokenizer := self._encoder.optional_tokenizer) is None:
            raise InputError("the reply names tokens by their text, and the model has no tokenizer: give --tokenizer")
        return tokenizer

    @functools.cached_property
    def special(self) -> frozenset[int]:
        """Servers may ban these, and leave them out of a text."""
        tokenizer = self._encoder.optional_tokenizer
        added = tokenizer.backend.get_added_tokens_decoder() if tokenizer else {}
        return frozenset(token for token, each in added.items() if each.special)

    @functools.cached_property
    def ambiguous(self) -> frozenset[int]:
        """Tokens that may share a text with another. A list by text then holds only one of them."""
        return frozenset(token for tokens in self._by_text.values() if len(tokens) > 1 for token in tokens)

    def tokens_named(self, name: Name) -> list[int]:
        if isinstance(name, int):
            return [name]
        return self._by_bytes.get(name, []) if isinstance(name, bytes) else self._by_text.get(name, [])

    def bytes_of(self, tokens: Iterable[int]) -> bytes:
        """As they stand in the middle of a text."""
        return b"".join(self._bytes.get(token, b"") for token in tokens)

    @functools.cached_property
    def drops_space(self) -> bool:
        """Whether the tokenizer leaves out a space that begins a text."""
        word = self.tokenizer.encode("a a")[1:].tolist()
        return self.tokenizer.decode(word).encode() != self.bytes_of(word)

    @functools.cached_property
    def _bytes(self) -> dict[int, bytes]:
        tokenizer = self.tokenizer
        pieces, before = tokenizer.backend.get_vocab(), tokenizer.encode("a").tolist()
        texts = tokenizer.backend.decode_batch([[*before, each] for each in pieces.values()], skip_special_tokens=False)
        start = tokenizer.decode(before)
        return {
            token: _part_of_character(piece)
            if LOST in text and LOST not in piece
            else text.removeprefix(start).encode()
            for (piece, token), text in zip(pieces.items(), texts, strict=True)
        }

    @functools.cached_property
    def _by_bytes(self) -> dict[bytes, list[int]]:
        found = defaultdict[bytes, list[int]](list)
        for token, own in sorted(self._bytes.items()):
            found[own].append(token)
        return found

    @functools.cached_property
    def _by_text(self) -> dict[str, list[int]]:
        found = defaultdict[str, list[int]](list)
        for token, own in sorted(self._bytes.items()):
            texts = _texts(own) | ({""} if token in self.special else set())
            texts |= {TIDIED.sub("", text) for text in texts}
            for text in texts | {text.removeprefix(" ") for text in texts if self.drops_space}:
                found[text].append(token)
        return found


def _part_of_character(piece: str) -> bytes:
    if found := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(found[1])
    return bytes(BYTE_OF[character] for character in piece if character in BYTE_OF)


def _texts(own: bytes) -> set[str]:
    """For bytes that are no UTF-8, SGLang writes Latin-1, llama-cpp-python nothing, and Ollama a mark for each."""
    try:
        return {own.decode()}
    except UnicodeDecodeError:
        each_marked = re.sub("[\udc80-\udcff]", LOST, own.decode(errors="surrogateescape"))
        return {own.decode("latin-1"), own.decode(errors="ignore"), own.decode(errors="replace"), each_marked}
