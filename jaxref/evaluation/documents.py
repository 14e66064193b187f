"""Documents on their way from text to windows. Scoring and training share it."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from jaxref.boundary.tokens import as_sequence, check_range
from jaxref.corpus.corpus import Corpus, Document
from jaxref.corpus.encoder import LONGEST_SEQUENCE, Encoder
from jaxref.corpus.files import with_first
from jaxref.corpus.protocols import Protocol
from jaxref.corpus.windows import Passage, Window, Windowing
from jaxref.errors import InputError
from jaxref.text.contents import Answered, Conversation, Instruction, Masked, Pair, Question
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

    def windows(self) -> Iterable[Window]:
        """Those of running text can be read once. A record's are a list."""
        if self.document.content is None:
            return self._windowing.cut_stream(self.running_tokens())
        with self.document.blamed():
            return self._answer_windows

    def running_tokens(self) -> Iterator[Tokens]:
        for piece in self._tokens():
            with self.document.blamed():
                check_range(piece[0], self._encoder.spec.vocab, self.tokens)
            self.tokens += piece.shape[1]
            yield piece

    @functools.cached_property
    def _answer_windows(self) -> list[Window]:
        content, encoder = self.document.content, self._encoder
        assert content is not None
        passages = choices_of(content, encoder) if isinstance(content, Question) else [passage_of(content, encoder)]
        self.tokens = sum(int(each.scored.sum()) for each in passages)
        if not isinstance(content, Masked):
            self.bytes = sum(int(each.sizes[each.scored].sum()) for each in passages)
        cut = [(number, window) for number, each in enumerate(passages) for window in self._windowing.cut_passage(each)]
        self.truncated = any(window.offset + len(passages[number].opening) > 0 for number, window in cut)
        return [
            replace(window, choice=number, followers=len(cut) - 1 - at) if isinstance(content, Question) else window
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


def walk(
    corpus: Corpus, encoder: Encoder, windowing: Windowing, documents: int = 0, count: int = 0, begun: int = 0
) -> Iterator[tuple[DocumentTokens, Window | bool]]:
    """Each document's windows, and then whether that was all of them. There is at least one window.

    It goes on after `documents` documents and `begun` windows of the next, which made `count` windows in all.
    """
    tokens = 0
    for document in itertools.islice(corpus, documents, None):
        reading, whole = DocumentTokens(document, encoder, windowing), True
        for window in itertools.islice(reading.windows(), begun, None):
            if count == windowing.max_windows:
                whole = False
                break
            yield reading, window
            count += 1
        yield reading, whole
        if count == windowing.max_windows:
            return
        tokens, begun = tokens + reading.tokens, 0
    if not count:
        raise windowing.too_short(corpus.name, tokens)


def named_windows(corpus: Corpus, encoder: Encoder, windowing: Windowing) -> Iterator[tuple[Document, Window]]:
    """The windows of a corpus, each with its document."""
    windows = ((reading, event) for reading, event in walk(corpus, encoder, windowing) if isinstance(event, Window))
    truncated = 0
    for reading, own in itertools.groupby(itertools.islice(windows, windowing.max_windows), lambda pair: pair[0]):
        truncated += reading.truncated
        yield from ((reading.document, window) for _, window in own)
    corpus.notes += windowing.truncation_notes(truncated)


def _without_final_newline(pieces: Iterable[str]) -> Iterator[str]:
    last = ""
    for piece in pieces:
        yield last
        last = piece
    yield last.removesuffix("\n")


def context_of(*encoders: Encoder) -> int:
    """The most tokens that each of the models is made to read at once."""
    return min(each.spec.learned_positions or each.spec.trained_context or LONGEST_SEQUENCE for each in encoders)


def with_whole_records(windowing: Windowing, *encoders: Encoder) -> Windowing:
    """Where nobody chose the window, it does not part an answer from its prompt."""
    longer = (context := context_of(*encoders)) > windowing.window and windowing.protocol == Protocol.WINDOWS
    return replace(windowing, record_window=context) if longer else windowing


def passage_of(content: Answered, encoder: Encoder) -> Passage:
    if isinstance(content, Masked):
        ids = content.ids
        return _passage(ids, np.zeros_like(ids), content.scored, encoder)
    if isinstance(content, Instruction):
        content = content.as_conversation() if encoder.optional_chat else content.as_pair()
    if isinstance(content, Pair):
        return _of_pair(content, encoder)
    if not any(message["role"] == "assistant" for message in content.messages[max(content.first_scored, 1) :]):
        raise InputError("the conversation has no answer of the assistant")
    return _passage(*encoder.chat.transcript(content), encoder, chat=True)


def choices_of(question: Question, encoder: Encoder) -> list[Passage]:
    prompt = question.prompt
    answers = [Pair(prompt, each) if isinstance(prompt, str) else prompt.answered(each) for each in question.choices]
    passages = [passage_of(answer, encoder) for answer in answers]
    if not all(each.scored.any() for each in passages):
        raise InputError("one of its choices makes no token")
    if any(each.bos is None and each.scored[0] for each in passages):
        raise InputError("nothing precedes a choice, so its first token has no score: give a prompt, or --bos")
    return passages


def chat_prompt(conversation: Conversation, encoder: Encoder) -> np.ndarray:
    """The tokens that ask for the assistant's next turn."""
    ids = encoder.chat.prompt(conversation)
    passage = _passage(ids, np.zeros_like(ids), np.zeros(len(ids), bool), encoder, chat=True)
    return as_sequence(np.concatenate([passage.opening, passage.tokens]), encoder.spec.vocab)


def _of_pair(pair: Pair, encoder: Encoder) -> Passage:
    """Tokenised as one text, as a model will meet it. A token that spans the join counts as the answer's."""
    parts = tokenise([pair.prompt + pair.answer], encoder.tokenizer)
    joined: np.ndarray = np.concatenate([np.zeros((2, 0), np.int32), *parts], axis=1, dtype=np.int32)
    ids, sizes = joined[0], joined[1]
    alone = encoder.encode(pair.prompt)
    shared = min(len(alone), len(ids))
    start = np.append(alone[:shared] == ids[:shared], False).argmin()
    return _passage(ids, sizes, np.arange(len(ids)) >= start, encoder)


def _passage(ids: np.ndarray, sizes: np.ndarray, scored: np.ndarray, encoder: Encoder, chat: bool = False) -> Passage:
    """A BOS that the tokens already have is not doubled. In a `chat` the template decides, unless the user did."""
    bos = encoder.bos if not chat or encoder.asked_bos or ids[:1].tolist() == [encoder.bos] else None
    unwanted = encoder.tokenizer.bos if chat and encoder.asked_bos is False else bos
    first = int(ids[:1].tolist() == [unwanted])
    tokens = as_sequence(ids, encoder.spec.vocab) if len(ids) else ids
    return Passage(tokens[first:], sizes[first:], scored[first:], bos)
