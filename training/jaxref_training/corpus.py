"""From what a bake is given to chunks, and the order in which they train."""

import contextlib
import datetime
import functools
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxref import migrations
from jaxref.boundary.writing import FileName
from jaxref.corpus.corpus import Corpus, Document, Input, rows_of
from jaxref.corpus.encoder import Encoder
from jaxref.corpus.windows import Passage, Windowing
from jaxref.errors import InputError
from jaxref.evaluation.documents import DocumentTokens, context_of, passage_of
from jaxref.evaluation.prompts import Expected
from jaxref.text.contents import Masked, Pair, Question
from jaxref_training.chunk_file import ChunkFile, Chunks
from jaxref_training.settings import BakeSettings

Data = FileName | Sequence[FileName] | Iterable[Mapping[str, Any]]
NO_END = "The model has no end token, so it cannot learn where an answer ends."


@dataclass(frozen=True)
class SplitCorpus:
    """Row i of training is the chunks from `starts[i]` to `starts[i + 1]`. `settings` are settled for the corpus."""

    held_out: ChunkFile
    training: ChunkFile
    starts: list[int]
    settings: BakeSettings

    @classmethod
    def split(cls, chunks: ChunkFile, settings: BakeSettings) -> "SplitCorpus":
        settings = settings.for_chunks(int(chunks.is_record.sum()))
        needed = max(settings.min_chunks or 2 * settings.held_out, settings.held_out + 1)
        if len(chunks) < needed:
            raise InputError(
                f"the corpus is too short: it makes {len(chunks)} chunks of {settings.chunk} tokens, and at least "
                f"{needed} are needed, {settings.held_out} of them to hold out. Add text, or lower --chunk"
            )
        chunks = _mixed(chunks, settings.seed) if settings.mix_records else chunks
        training = chunks.part(slice(settings.held_out, None)).part(slice(settings.train_chunks or None))
        starts, room = list[int](), 0
        for number, length in enumerate(training.lengths.tolist()):
            if length > room:
                starts.append(number)
                room = min(settings.pack, settings.chunk)
            room -= length
        settings = settings.for_rows(len(starts), packed=len(starts) < len(training))
        return cls(chunks.part(slice(settings.held_out)), training, [*starts, len(training)], settings)

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for chunks in (self.held_out[:], self.training):
            for block in chunks.blocks():
                digest.update(block.tokens.astype("<i4").tobytes())
            for block in chunks.blocks():
                digest.update(block.scored.tobytes())
        return digest.hexdigest()

    def batch(self, step: int) -> Chunks:
        """A function of the step alone, so that a resumed run needs no reader's state."""
        settings, count = self.settings, len(self.starts) - 1
        passes, rows = np.divmod(step * settings.batch + np.arange(settings.batch), count)
        for number in np.unique(passes) if settings.shuffle else ():
            order = np.random.default_rng([settings.seed, int(number)]).permutation(count)
            rows[passes == number] = order[rows[passes == number]]
        return self.training.packed([range(self.starts[row], self.starts[row + 1]) for row in rows])


def _mixed(chunks: ChunkFile, seed: int) -> ChunkFile:
    """Running text keeps its order, and the records are spread among it in one that their own order has no part in."""
    text, records = np.flatnonzero(~chunks.is_record), np.flatnonzero(chunks.is_record)
    by_content = np.array(
        sorted(records.tolist(), key=lambda row: hashlib.sha256(chunks.stored(row).data).digest()), int
    )
    places = np.concatenate([np.linspace(0, 1, len(each), endpoint=False) for each in (text, records)])
    rows = np.concatenate([text, np.random.default_rng(seed).permutation(by_content)])
    return chunks.part(rows[places.argsort(stable=True)])


class Chunker:
    """Cuts documents into chunks. As in `jaxref eval`, each opens with the encoder's BOS, if it has one.

    A record with a prompt stays whole up to `longest` tokens, in a chunk that is longer than the others.
    """

    def __init__(self, encoder: Encoder, chunk: int, longest: int = 0, add_end_token: bool = False) -> None:
        self.encoder, self._chunk, self._longest = encoder, chunk, max(chunk, longest)
        self.bos, self._adds_end = encoder.bos, add_end_token
        self.notes: list[str] = []

    def read(self, documents: Iterable[Document], *, keep_short: bool = False) -> ChunkFile:
        """Running text gives whole chunks only. With `keep_short`, a text that fills none is one short chunk."""
        chunks, room = ChunkFile(self._chunk, self._longest), self._chunk - (self.bos is not None)
        pending, cut = np.zeros(0, np.int32), 0
        for document in documents:
            if document.content is not None:
                cut += self._add_record(chunks, self._passage(document))
                continue
            if len(pending):
                pending = np.concatenate([pending, self._ends[:1]])
            for tokens in self._running(document):
                pending = np.concatenate([pending, tokens], dtype=np.int32)
                whole = len(pending) // room * room
                self._add_running(chunks, pending[:whole])
                pending = pending[whole:]
        if cut:
            self.notes.append(
                f"{cut} records are longer than {self._longest} tokens, so their answers see only part of them."
            )
        if keep_short and not len(chunks):
            self._add_running(chunks, pending)
        return chunks

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        return np.array(sorted(each for each in self.encoder.end_tokens if 0 <= each < self.encoder.spec.vocab), "i4")

    def _running(self, document: Document) -> Iterator[np.ndarray]:
        """A BOS that the text begins with is left out. The last piece is empty, so that there always is one."""
        count = 0
        for ids, _ in DocumentTokens(document, self.encoder, Windowing()).running_tokens():
            yield ids[1:] if not count and ids[:1].tolist() == [self.bos] else ids
            count += len(ids)
        if not count and document.line is None:
            self.notes.append(f"{document.name} is empty.")
        yield np.zeros(0, np.int32)

    def _passage(self, document: Document) -> Passage:
        content = document.content
        assert content is not None and not isinstance(content, Question)
        with document.blamed():
            if isinstance(content, Pair) and not content.answer:
                raise InputError("the answer is empty, so there is nothing to learn")
            passage = passage_of(content, self.encoder)
        return self._ended(passage) if self._adds_end and not isinstance(content, Masked) else passage

    def _ended(self, passage: Passage) -> Passage:
        """Of several end tokens, the last answer gets the tokenizer's own."""
        if not len(self._ends) and NO_END not in self.notes:
            self.notes.append(NO_END)
        last = Expected.of_scored(np.append(0, passage.tokens), np.append(False, passage.scored))
        if not len(self._ends) or last is None or np.isin(last.answer, self._ends).any():
            return passage
        own, kept = self.encoder.tokenizer.eos_token, slice(np.flatnonzero(passage.scored)[-1] + 1)
        tokens = np.append(passage.tokens[kept], self._ends[(self._ends == own).argmax()])
        return Passage(tokens, np.zeros_like(tokens), np.append(passage.scored[kept], True), passage.bos)

    def _add_record(self, chunks: ChunkFile, passage: Passage) -> bool:
        """Gives whether it was cut."""
        if self._longest == self._chunk or len(passage.opening) + len(passage.tokens) <= self._chunk:
            return self._add(chunks, passage, is_record=True) > 1
        windows = list(Windowing(window=self._longest).cut_passage(passage))
        for window in windows:
            chunks.append(window.tokens, np.isin(np.arange(len(window.tokens)), window.places), is_record=True)
        return any(window.offset + len(passage.opening) > 0 for window in windows)

    def _add_running(self, chunks: ChunkFile, tokens: np.ndarray) -> None:
        self._add(chunks, Passage(tokens, np.zeros_like(tokens), np.ones(len(tokens), bool), self.bos))

    def _add(self, chunks: ChunkFile, passage: Passage, is_record: bool = False) -> int:
        """Gives the number of parts that it was cut into. Those with nothing to learn are left out."""
        opening = passage.opening
        starts = range(0, len(passage.tokens), self._chunk - len(opening))
        for start in starts:
            part = slice(start, start + starts.step)
            scored = np.concatenate([np.zeros(len(opening), bool), passage.scored[part]])
            scored[0] = False
            if scored.any():
                chunks.append(np.concatenate([opening, passage.tokens[part]]), scored, is_record)
        return len(starts)


def inputs_of(what: str, data: Data) -> list[Input]:
    """Paths, or one stream of records."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        message = f"{what} must be a file's name, a list of them, or records; got a {type(data).__name__}."
        if isinstance(data, Mapping):
            message += f" Choose one of its parts: {', '.join(map(repr, list(data)[:8]))}"
        raise InputError(message)
    if isinstance(data, Sequence) and all(isinstance(each, str | os.PathLike) for each in data):
        return [os.fspath(each) for each in data]
    return [rows_of(data)]


def read_corpus(
    documents: Corpus, encoder: Encoder, settings: BakeSettings, begun: Mapping[str, Any]
) -> tuple[Chunker, SplitCorpus]:
    """A bake that resumes reads as it did at first. `begun` is its manifest, if the folder has one."""
    cuts = migrations.bake_cuts_records(begun)
    longest = settings.chunk if cuts else settings.longest_record or context_of(encoder)

    def read(bos: bool | None) -> tuple[Chunker, SplitCorpus]:
        reader = Chunker(encoder.with_bos(bos), settings.chunk, longest, settings.add_end_token)
        return reader, SplitCorpus.split(reader.read(documents), settings)

    encoder.today = datetime.date.today()
    with contextlib.suppress(TypeError, ValueError):
        encoder.today = datetime.date.fromisoformat(begun.get("today", ""))
    # The tokenizer's choice of BOS may have changed since.
    keeps_bos = begun and encoder.asked_bos is None and begun.get("asked_bos") is None
    options = documents.options
    for kind, bos in migrations.bake_readings(begun, documents.paths):
        documents.copy_pipes()
        documents.default_to(kind)
        with contextlib.suppress(InputError):  # the last line raises it, if none fits
            if (found := read(bos if keeps_bos else encoder.asked_bos))[1].sha256() == begun["corpus"]:
                return found
        documents.options = options
    changed = keeps_bos and begun.get("bos", encoder.bos) != encoder.bos
    return read(begun["bos"] is not None if changed else encoder.asked_bos)
