"""One document on its way from text to windows."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from jaxref.corpus.corpus import Corpus, Document
from jaxref.corpus.encoder import Encoder
from jaxref.corpus.files import with_first
from jaxref.corpus.protocols import Protocol
from jaxref.corpus.windows import Window, Windowing
from jaxref.errors import InputError
from jaxref.evaluation.passages import choices_of, passage_of
from jaxref.text.contents import Content, Masked, Question
from jaxref.text.tokenising import Tokens, tokenise, without_text


class DocumentTokens:
    """Counts what it reads. `bytes` and `words` are None for token ids; a word is a run without white space.

    Of a record with answers, `bytes` counts those alone, and `words` is None.
    """

    def __init__(self, document: Document, encoder: Encoder, windowing: Windowing) -> None:
        self.document, self._encoder, self._windowing = document, encoder, windowing
        self.tokens = 0
        self.bytes: int | None = None
        self.words: int | None = None
        self.truncated = False  # whether an answer was scored without the start of its prompt

    def windows(self) -> Iterator[Window]:
        if self.document.content is None:
            return self._windowing.cut_stream(self.running_tokens())
        with self.document.blamed():
            return iter(self._answer_windows(self.document.content))

    def running_tokens(self) -> Iterator[Tokens]:
        return self._checked(self._tokens())

    def _answer_windows(self, content: Content) -> list[Window]:
        asks = isinstance(content, Question)
        encoder = self._encoder
        passages = choices_of(content, encoder) if isinstance(content, Question) else [passage_of(content, encoder)]
        self.tokens = sum(int(each.scored.sum()) for each in passages)
        if not isinstance(content, Masked):
            self.bytes = sum(int(each.sizes[each.scored].sum()) for each in passages)
        cut = [(number, window) for number, each in enumerate(passages) for window in self._windowing.cut_passage(each)]
        self.truncated = any(window.offset + len(passages[number].opening) > 0 for number, window in cut)
        return [
            replace(window, choice=number, followers=len(cut) - 1 - at) if asks else window
            for at, (number, window) in enumerate(cut)
        ]

    def _tokens(self) -> Iterator[Tokens]:
        first, pieces = with_first(self.document.pieces)
        if isinstance(first, np.ndarray):
            return map(without_text, pieces)
        llama_cpp = self._windowing.protocol == Protocol.LLAMA_CPP
        text = _without_final_newline(self._counted(pieces)) if llama_cpp else self._counted(pieces)
        return tokenise(text, self._encoder.tokenizer, special=not llama_cpp)

    def _counted(self, pieces: Iterable[str]) -> Iterator[str]:
        self.bytes, self.words, in_word = 0, 0, False
        for piece in filter(None, pieces):
            self.bytes += len(piece.encode())
            self.words += len(piece.split()) - (in_word and not piece[0].isspace())
            in_word = not piece[-1].isspace()
            yield piece

    def _checked(self, pieces: Iterable[Tokens]) -> Iterator[Tokens]:
        vocab = self._encoder.spec.vocab
        for piece in pieces:
            if len(outside := np.flatnonzero((piece[0] < 0) | (piece[0] >= vocab))):
                raise InputError(
                    f"{self.document.name}: the token id {piece[0, outside[0]]} at index {self.tokens + outside[0]} "
                    f"is out of range: the vocabulary has {vocab} entries"
                )
            self.tokens += piece.shape[1]
            yield piece


def named_windows(corpus: Corpus, encoder: Encoder, windowing: Windowing) -> Iterator[tuple[Document, Window]]:
    """The windows of a corpus, each with its document. There is at least one."""
    tokens, count, truncated = 0, 0, 0
    for document in corpus:
        reading = DocumentTokens(document, encoder, windowing)
        for window in reading.windows():
            yield document, window
            if (count := count + 1) == windowing.max_windows:
                break
        tokens, truncated = tokens + reading.tokens, truncated + reading.truncated
        if count == windowing.max_windows:
            break
    corpus.notes += windowing.truncation_notes(truncated)
    if not count:
        raise windowing.too_short(corpus.name, tokens)


def _without_final_newline(pieces: Iterable[str]) -> Iterator[str]:
    last = ""
    for piece in pieces:
        yield last
        last = piece
    yield last.removesuffix("\n")
