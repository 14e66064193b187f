"""From text, JSON Lines and token ids to chunks, and the order in which they train."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxref.errors import InputError
from jaxref.subject import Subject
from jaxref.text.files import read_text
from jaxref.text.tokenizer import end_tokens
from jaxref.tokens import as_sequence
from jaxref.writing import FileName
from jaxref_training.settings import Settings

JSON_LINES = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class Chunks:
    """Each is [chunks, time]. A short chunk is padded with tokens that are not `scored`."""

    tokens: np.ndarray
    scored: np.ndarray

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | np.ndarray) -> "Chunks":
        return Chunks(self.tokens[rows], self.scored[rows])

    def count_among(self, others: "Chunks") -> int:
        known = {row.tobytes() for row in others.tokens}
        return sum(row.tobytes() in known for row in self.tokens)


@dataclass(frozen=True)
class Corpus:
    held_out: Chunks
    training: Chunks

    @classmethod
    def split(cls, chunks: Chunks, settings: Settings) -> "Corpus":
        needed = max(settings.min_chunks or 2 * settings.held_out, settings.held_out + 1)
        if len(chunks) < needed:
            raise InputError(
                f"the corpus is too short: it makes {len(chunks)} chunks of {settings.chunk} tokens, and at least "
                f"{needed} are needed, {settings.held_out} of them to hold out. Add text, or lower --chunk"
            )
        return cls(chunks[: settings.held_out], chunks[settings.held_out :][: settings.train_chunks or None])

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for chunks in (self.held_out, self.training):
            digest.update(chunks.tokens.astype("<i4").tobytes() + chunks.scored.tobytes())
        return digest.hexdigest()

    def batch(self, step: int, settings: Settings) -> Chunks:
        """A function of the step alone, so that a resumed run needs no reader's state."""
        passes, rows = np.divmod(step * settings.batch + np.arange(settings.batch), len(self.training))
        for number in np.unique(passes) if settings.shuffle else ():
            order = np.random.default_rng([settings.seed, number]).permutation(len(self.training))
            rows[passes == number] = order[rows[passes == number]]
        return self.training[rows]


@dataclass(frozen=True)
class _Passage:
    """Running text, or with `answer_start`, a prompt and its answer. No BOS opens it."""

    tokens: np.ndarray
    answer_start: int | None = None


class Reader:
    """Cuts files into chunks. As in `jaxref eval`, each opens with the subject's BOS, if it has one."""

    def __init__(self, subject: Subject, chunk: int, encoding: str | None = None) -> None:
        self._subject, self._chunk, self._encoding = subject, chunk, encoding
        self.bos = subject.bos
        self._opening = [] if self.bos is None else [self.bos]
        self.notes: list[str] = []

    def read(self, files: Sequence[FileName], *, keep_short: bool = False) -> Chunks:
        """Running text gives whole chunks only. With `keep_short`, a text that fills none is one short chunk."""
        room = self._chunk - len(self._opening)
        rows: list[_Passage] = []
        pending, separator, cut = np.zeros(0, np.int32), None, 0
        for passage in (passage for file in files for passage in self._passages(file)):
            if (answer := passage.answer_start) is not None:
                starts = range(answer // room * room, len(passage.tokens), room)
                rows += [_Passage(passage.tokens[start : start + room], max(answer - start, 0)) for start in starts]
                cut += len(passage.tokens) > room
                continue
            if len(pending):
                separator = self._separator() if separator is None else separator
                pending = np.concatenate([pending, separator])
            pending = np.concatenate([pending, passage.tokens])
            whole = len(pending) // room * room
            rows += map(_Passage, pending[:whole].reshape(-1, room))
            pending = pending[whole:]
        if cut:
            self.notes.append(f"{cut} records are longer than --chunk, so their answers see only part of them.")
        return self._padded(rows or [_Passage(pending)] * keep_short)

    def _separator(self) -> np.ndarray:
        ends = [token for token in end_tokens(self._subject.checkpoint) if 0 <= token < self._subject.spec.vocab]
        return np.array(sorted(ends)[:1], np.int32)

    def _padded(self, rows: Sequence[_Passage]) -> Chunks:
        tokens, scored = (np.zeros((len(rows), self._chunk), dtype) for dtype in (np.int32, bool))
        first = len(self._opening)
        tokens[:, :first] = self._opening
        for number, row in enumerate(rows):
            end = first + len(row.tokens)
            tokens[number, first:end] = row.tokens
            scored[number, max(first + (row.answer_start or 0), 1) : end] = True
        return Chunks(tokens, scored)[np.flatnonzero(scored.any(axis=1))]

    def _passages(self, file: FileName) -> Iterable[_Passage]:
        text = read_text(file, self._encoding)
        if isinstance(text.content, str) and text.name.lower().removesuffix(".gz").endswith(JSON_LINES):
            return self._records(text.name, text.content)
        try:
            return [_Passage(self._tokens(text.content))]
        except InputError as error:
            raise InputError(f"{text.name}: {error}") from None

    def _tokens(self, content: str | np.ndarray) -> np.ndarray:
        tokens = self._subject.encode(content) if isinstance(content, str) else content
        tokens = as_sequence(tokens, self._subject.spec.vocab) if len(tokens) else tokens
        return tokens[len(self._opening) :] if tokens[:1].tolist() == self._opening else tokens

    def _records(self, name: str, content: str) -> Iterator[_Passage]:
        # Not `splitlines`, which also breaks at characters that a JSON string may hold.
        for number, line in enumerate(content.split("\n"), 1):
            try:
                yield from [self._record(json.loads(line))] if line.strip() else []
            except InputError as error:
                raise InputError(f"{name}, line {number}: {error}") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{name}, line {number}: not valid JSON: {getattr(error, 'msg', error)}") from None

    def _record(self, record: Any) -> _Passage:
        match record:
            case {"text": str(text)} if not record.keys() & {"prompt", "answer"}:
                return _Passage(self._tokens(text))
            case {"prompt": str(prompt), "answer": str(answer)} if "text" not in record:
                if not answer:
                    raise InputError("the answer is empty, so there is nothing to learn")
                # Tokenised as one text, as a model will meet it. A token that spans the join counts as the answer's.
                alone, tokens = self._tokens(prompt), self._tokens(prompt + answer)
                shared = min(len(alone), len(tokens))
                return _Passage(tokens, int(np.append(alone[:shared] == tokens[:shared], False).argmin()))
        raise InputError(
            'a record must be an object with either the string "text", or the strings "prompt" and "answer"'
        )
