"""Files, folders and JSON Lines as one stream of documents."""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxref.errors import InputError
from jaxref.text import files
from jaxref.writing import writing

DEFAULT_FIELD = "text"
JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
# What Windows leaves in folders. Other systems hide theirs behind a dot.
LITTER = ("thumbs.db", "desktop.ini", "__macosx")


@dataclass(frozen=True)
class Document:
    """A file, or one `line` of JSON Lines. Its pieces are all text or all token ids, and can be read once."""

    file: str
    line: int | None
    pieces: Iterable[Any]

    @property
    def name(self) -> str:
        return self.file if self.line is None else f"{self.file}, line {self.line}"


class Corpus:
    """`normalised` gathers what was changed in the documents read so far. The folder `skipped` is never read."""

    def __init__(
        self,
        paths: Sequence[str],
        field: str | None = None,
        encoding: str | None = None,
        *,
        raw: bool = False,
        skipped: Path | None = None,
    ) -> None:
        if list(paths).count(files.STANDARD_INPUT) > 1:
            raise InputError("standard input can be read only once")
        self.field, self.encoding, self.raw = field, encoding, raw
        self.name = files.name_of(paths[0]) if len(paths) == 1 else "the corpus"
        self.normalised: set[str] = set()
        seen = {os.path.realpath(skipped.expanduser())} if skipped else set()
        self._files = [(files.name_of(file), file) for path in paths for file in _files_of(path, seen)]
        self._open = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def __iter__(self) -> Iterator[Document]:
        for name, path in self._files:
            head, blocks = files.with_head(files.read_blocks(path, name))
            if files.holds_ids(head, name):
                yield Document(name, None, files.id_pieces(blocks, name))
            elif self._holds_json(head, name):
                pieces = files.text_pieces(blocks, name, self.encoding, False, self.normalised)
                for number, line in enumerate(_lines(pieces), 1):
                    if line.strip():
                        yield Document(name, number, self._content(line, f"{name}, line {number}"))
            else:
                yield Document(name, None, files.text_pieces(blocks, name, self.encoding, self.raw, self.normalised))

    @property
    def paths(self) -> list[str]:
        return [path for _, path in self._files]

    def plain_bytes(self) -> int | None:
        """How much text there is, where the files' sizes tell."""
        opaque = (*JSON_SUFFIXES, ".gz", ".npy")
        known = all(os.path.isfile(path) and not name.lower().endswith(opaque) for name, path in self._files)
        return sum(os.path.getsize(path) for _, path in self._files) if known else None

    def describe(self) -> dict[str, Any]:
        """How it is read, and each file's digest. A pipe is first copied to a file, so that it can be read again."""
        self._files = [(name, path if os.path.isfile(path) else self._copy(path)) for name, path in self._files]
        files = []
        for name, path in self._files:
            with open(path, "rb") as file:
                files.append(
                    {"file": os.path.basename(name), "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
                )
        return {"field": self.field, "encoding": self.encoding, "raw": self.raw, "inputs": files}

    def _copy(self, path: str) -> str:
        with (
            contextlib.nullcontext(sys.stdin.buffer) if path == files.STANDARD_INPUT else open(path, "rb") as source,
            writing(f"a copy of {files.name_of(path)} in {tempfile.gettempdir()}"),
        ):
            copy = os.path.join(self._open.enter_context(tempfile.TemporaryDirectory()), "input")
            with open(copy, "wb") as target:
                shutil.copyfileobj(source, target)
        return copy

    def _holds_json(self, head: bytes, name: str) -> bool:
        if name.lower().removesuffix(".gz").endswith(JSON_SUFFIXES):
            return True
        opening = head.decode(files.guess_encoding(head), "ignore").removeprefix("\ufeff").lstrip()
        return self.field is not None and opening.startswith("{")

    def _content(self, line: str, place: str) -> list[Any]:
        try:
            record = json.loads(line.removeprefix("\ufeff"))  # files that were joined each bring their mark
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"{place} is not JSON ({reason}): JSON Lines has one object on each line") from None
        field = DEFAULT_FIELD if self.field is None else self.field
        if not isinstance(record, dict):
            raise InputError(f"{place} holds a {type(record).__name__}: JSON Lines has one object on each line")
        if field not in record:
            known = ", ".join(map(repr, list(record)[:8])) or "none"
            raise InputError(f"{place} has no field {field!r}: choose one with --field. It has {known}")
        value = record[field]
        if isinstance(value, list) and all(type(token) is int and abs(token) < 1 << 63 for token in value):
            return [np.array(value, np.int64)]
        if not isinstance(value, str):
            raise InputError(f"{place}: {field!r} should be text or a list of token ids, not {json.dumps(value):.40}")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{place}: {field!r} has half a surrogate pair at character {error.start}") from None
        return [value]


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    """Cut at line feeds only: the other separators that `splitlines` knows may stand inside a JSON string."""
    parts: list[str] = []
    for piece in pieces:
        *ended, rest = piece.split("\n")
        for end in ended:
            yield "".join([*parts, end])
            parts = []
        parts.append(rest)
    yield "".join(parts)


def _files_of(path: str, seen: set[str]) -> list[str]:
    if path == files.STANDARD_INPUT:
        return [path]
    path = os.path.expanduser(path)
    try:
        os.stat(path)
        found = list(_walk(path, set(seen))) if os.path.isdir(path) else [path]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if not found:
        raise InputError(f"{path} holds no files to score")
    return found


def _walk(folder: str, seen: set[str]) -> Iterator[str]:
    """In the order of their names, following links, each folder once."""
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    for name in sorted(os.listdir(folder)):
        if name.startswith(".") or name.lower() in LITTER:
            continue
        path = os.path.join(folder, name)
        os.stat(path)  # a broken link is an error, not a document less
        if os.path.isdir(path):
            yield from _walk(path, seen)
        elif os.path.isfile(path):
            yield path
