"""Files, folders and records as one stream of documents."""

import contextlib
import functools
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxref.boundary.writing import writing
from jaxref.corpus import files
from jaxref.corpus.columns import MASKS, filled, flag_of, folded
from jaxref.corpus.compressed import without_compression
from jaxref.corpus.folders import files_of, papers_among
from jaxref.corpus.formats import Opened, ReadOptions, format_by_name
from jaxref.corpus.protocols import Format
from jaxref.corpus.records import Record, listed_numbers
from jaxref.corpus.unread import objection
from jaxref.errors import InputError
from jaxref.text.contents import Content

IN_MEMORY = "the records"

# A path, or records in Python.
Input = str | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Document:
    """A file, or a record, which `line` numbers in its file's `unit`.

    It has a `content`, or else pieces that are all text or all token ids, and can be read once.
    """

    file: str
    line: int | None
    pieces: Iterable[Any] = ()
    content: Content | None = None
    id: Any = None
    unit: str = "line"

    @property
    def name(self) -> str:
        return self.file if self.line is None else f"{self.file}, {self.unit} {self.line}"

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Puts its name before the errors raised within."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None


def rows_of(data: Any) -> Any:
    """A pandas DataFrame iterates over its columns' names, so it is replaced by its records."""
    return (row.dropna().to_dict() for _, row in data.iterrows()) if hasattr(data, "iterrows") else data


class Corpus:
    """Of what was read so far, `accounts` says how each file was read, and `normalised` what was changed.

    The folder `skipped` is never read. For `training`, choices are not read.
    If it is `lenient`, the columns that were named may be meant for another corpus.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        options: ReadOptions | None = None,
        *,
        skipped: Path | None = None,
        training: bool = False,
        lenient: bool = False,
    ) -> None:
        paths = [each for each in inputs if isinstance(each, str)]
        if paths.count(files.STANDARD_INPUT) > 1:
            raise InputError("standard input can be read only once")
        self.options, self._training = options or ReadOptions(), training
        flag = next(map(flag_of, self.options.columns.named), None)
        if flag and self.options.format in (Format.TEXT, Format.IDS):
            raise InputError(f"{flag} names a column, and --format {self.options.format} reads none")
        self._column_flag = None if lenient else flag  # with one, some input must have records
        self.normalised: set[str] = set()
        self.accounts: list[dict[str, Any]] = []
        self.notes: list[str] = []
        self._inputs: list[tuple[str, Input]] = []
        self._folders: list[list[str]] = []
        seen = {os.path.realpath(skipped.expanduser())} if skipped else set()
        for each in inputs:
            if not isinstance(each, str):
                self._inputs.append((IN_MEMORY, each))
                continue
            found = files_of(each, seen)
            self._inputs += [(files.name_of(file), file) for file in found]
            self._folders += [found] if found != [os.path.expanduser(each)] else []
        self._named = set(paths)
        self.name = "the corpus" if len(inputs) != 1 else files.name_of(paths[0]) if paths else IN_MEMORY
        self._open = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def __iter__(self) -> Iterator[Document]:
        self.accounts, self.notes = [], []
        self._require_records()
        for name, source in self._inputs:
            if not isinstance(source, str):
                self.accounts.append({"file": name, "format": "python"})
                yield from self._documents(name, enumerate(source, 1), "record")
                continue
            if name in self._papers:
                self.accounts.append({"file": name, "format": "skipped"})
                continue
            opened = Opened(source, name, self.options, self.normalised)
            self.accounts.append(opened.account)
            if opened.pieces is None:
                yield from self._documents(name, opened.records, opened.unit)
            elif self._column_flag and len(self._inputs) == 1:
                raise self._no_records()
            else:
                yield Document(name, None, opened.pieces)

    @property
    def paths(self) -> list[str]:
        return [source for _, source in self._inputs if isinstance(source, str)]

    def plain_bytes(self) -> int | None:
        """How much text there is, where the files' sizes tell."""

        def is_plain(path: str) -> bool:
            packed = without_compression(path.lower()) != path.lower() or path.lower().endswith(".npy")
            return files.is_regular(path) and not packed and not format_by_name(path)

        return sum(map(os.path.getsize, self.paths)) if all(map(is_plain, self.paths)) else None

    def default_to(self, kind: str | None) -> None:
        """Unless a format or a column was asked for."""
        if kind and self.options.format == Format.AUTO and not self.options.columns.named:
            self.options = replace(self.options, format=Format(kind))

    def copy_pipes(self) -> None:
        """So that they can be read again."""
        self._inputs = [
            (name, self._copy(source) if isinstance(source, str) and not files.is_regular(source) else source)
            for name, source in self._inputs
        ]

    def describe(self) -> dict[str, Any]:
        """How it is read, and each file's digest."""
        self.copy_pipes()
        digests = []
        for (name, _), path in zip(self._inputs, self.paths, strict=True):
            with open(path, "rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            digests.append({"file": os.path.basename(name), "sha256": digest})
            if name in self._papers:
                digests[-1]["format"] = "skipped"
        options, columns = self.options, dict(self.options.columns.named)
        described = {"field": columns.pop("text", None), "encoding": options.encoding, "raw": options.raw}
        return described | {"format": str(options.format), "columns": columns, "inputs": digests}

    @property
    def _papers(self) -> set[str]:
        return set() if self.options.format == Format.TEXT else self._papers_found

    @functools.cached_property
    def _papers_found(self) -> set[str]:
        return set().union(*map(papers_among, self._folders)) - self._named

    def _no_records(self) -> InputError:
        return InputError(f"{self._column_flag} names a column, but {self.name} has no records with it")

    def _require_records(self) -> None:
        """Among several inputs, one that has columns is enough."""
        if self._column_flag and len(self._inputs) > 1:
            self.copy_pipes()
            if all(
                isinstance(source, str)
                and (name in self._papers or Opened(source, name, self.options, set()).pieces is not None)
                for name, source in self._inputs
            ):
                raise self._no_records()

    def _copy(self, path: str) -> str:
        with (
            contextlib.nullcontext(sys.stdin.buffer) if path == files.STANDARD_INPUT else open(path, "rb") as source,
            writing(f"a copy of {files.name_of(path)} in {tempfile.gettempdir()}"),
        ):
            copy = os.path.join(self._open.enter_context(tempfile.TemporaryDirectory()), "input")
            with open(copy, "wb") as target:
                shutil.copyfileobj(source, target)
        return copy

    def _fit(self, values: Mapping[str, Any], place: Document) -> tuple[str, dict[str, str]]:
        """The first reading that loses nothing. A table of several kinds leaves the other kinds' columns empty."""
        columns, objections = self.options.columns, []
        # A classifier's `labels` are no mask.
        names = [name for name in values if folded(name) not in MASKS or listed_numbers(values[name]) is not None]
        full = filled(values)
        for among in ([n for n in names if n in full], [n for n in names if values[n] is not None], names):
            if fit := columns.fit(tuple(among), choices=not self._training):
                if not (found := objection(values, *fit, columns)):
                    return fit
                objections.append(found)
        raise InputError(f"{place.name}: {objections[0]}" if objections else f"{place.name} {columns.lack(values)}")

    def _documents(self, name: str, records: Iterable[tuple[int, Any]], unit: str) -> Iterator[Document]:
        account = self.accounts[-1]
        account |= {"records": {}, "columns": []}
        for number, values in records:
            place = Document(name, number, unit=unit)
            if not isinstance(values, Mapping):
                raise InputError(f"{place.name} holds a {type(values).__name__}, and a record is an object")
            kind, parts = self._fit(values, place)
            with place.blamed():
                record = Record(values, parts, cells=account["format"] == Format.CSV)
                content = record.content(kind)
            account["records"][kind] = account["records"].get(kind, 0) + 1
            account["columns"] += [column for column in parts.values() if column not in account["columns"]]
            if isinstance(content, str | np.ndarray):
                yield Document(name, number, [content], None, record.id, unit)
            else:
                yield Document(name, number, (), content, record.id, unit)
