"""Reads what a bake is given. One that resumes reads it as it did when it began."""

import contextlib
import datetime
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxref import migrations
from jaxref.boundary.writing import FileName
from jaxref.corpus.corpus import Corpus, Input, rows_of
from jaxref.corpus.encoder import Encoder
from jaxref.errors import InputError
from jaxref.evaluation.documents import context_of
from jaxref_training.corpus import Chunker, SplitCorpus
from jaxref_training.settings import BakeSettings

Data = FileName | Sequence[FileName] | Iterable[Mapping[str, Any]]


def inputs_of(what: str, data: Data) -> list[Input]:
    """Paths, or one stream of records."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        advice = (
            f" Choose one of its parts: {', '.join(map(repr, list(data)[:8]))}" if isinstance(data, Mapping) else ""
        )
        raise InputError(
            f"{what} must be a file's name, a list of them, or records; got a {type(data).__name__}.{advice}"
        )
    if isinstance(data, Sequence) and all(isinstance(each, str | os.PathLike) for each in data):
        return [os.fspath(each) for each in data]
    return [rows_of(data)]


def read_corpus(
    documents: Corpus, encoder: Encoder, settings: BakeSettings, begun: Mapping[str, Any]
) -> tuple[Chunker, SplitCorpus]:
    """`begun` is the manifest of the bake that is in the folder, if one is."""

    cuts = migrations.bake_cuts_records(begun)
    longest = settings.chunk if cuts else settings.longest_record or context_of(encoder)

    def read(bos: bool | None) -> tuple[Chunker, SplitCorpus]:
        reader = Chunker(encoder.with_bos(bos), settings.chunk, longest)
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
