"""Tells what a file holds, from its name and its first bytes, and opens it."""

import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxref.boundary.writing import writing
from jaxref.errors import InputError
from jaxref.text import files
from jaxref.text.arrow_records import FILE_MAGIC, PARQUET_MAGIC, STREAM_MAGIC, arrow_records
from jaxref.text.binary import binary_kind
from jaxref.text.columns import Columns
from jaxref.text.csv_records import find_table, looks_like_table, table_records
from jaxref.text.json_records import JsonValues, looks_like_json, records_within
from jaxref.text.protocols import Format

JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
SUFFIXES = dict.fromkeys(JSON_SUFFIXES, Format.JSON) | dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), Format.CSV)
SUFFIXES |= {".parquet": Format.PARQUET, ".arrow": Format.ARROW, ".feather": Format.ARROW}
MARKUP_SUFFIXES = (".xml", ".yaml", ".yml", ".toml")
NUMBERS = re.compile(r"[\s\[]*\d+(?:[\s,\[\]]+\d+){3,}+[\s,\[\]]*")


@dataclass(frozen=True)
class ReadOptions:
    """How files are to be read. `first_release` lists the suffixes of JSON Lines, for a run that 0.1.0 began.

    That release read all else as prose, and a run must go on as it began.
    """

    format: Format = Format.AUTO
    columns: Columns = field(default_factory=Columns)
    encoding: str | None = None
    raw: bool = False
    first_release: tuple[str, ...] = ()


def format_by_name(name: str) -> Format | None:
    bare = files.without_compression(name.lower())
    return next((kind for suffix, kind in SUFFIXES.items() if bare.endswith(suffix)), None)


class Opened:
    """One file, which has either `pieces` of text or ids, or numbered `records`. `account` says how it is read."""

    def __init__(self, path: str, name: str, options: ReadOptions, changes: set[str]) -> None:
        self._path, self._name, self._options, self._changes = path, name, options, changes
        self.account: dict[str, Any] = {"file": name}
        self.pieces: Iterable[Any] | None = None
        self.records: Iterable[tuple[int, Any]] = ()
        self.unit, self.note = "line", ""
        self._head, self._blocks = files.with_head(files.read_blocks(path, name, self.account))
        if files.holds_ids(self._head, name):
            self.account["format"], self.pieces = "npy", files.id_pieces(self._blocks, name)
            return
        guessed = files.guess_encoding(self._head, wide=not options.first_release)
        self._encoding = files.known_encoding(options.encoding or guessed)
        self._text = self._head.decode(self._encoding, "ignore").removeprefix("\ufeff")
        self._whole = len(self._head) < files.BLOCK_BYTES
        self.format = self._detected() if options.format == Format.AUTO else options.format
        self.account["format"] = str(self.format)
        {Format.TEXT: self._prose, Format.IDS: self._ids, Format.JSON: self._json, Format.CSV: self._csv}.get(
            self.format, self._arrow
        )()

    def _detected(self) -> Format:
        name, text, options = self._name, self._text, self._options
        if options.first_release:
            named = name.lower().removesuffix(".gz").endswith(options.first_release)
            opens_object = options.columns.text is not None and text.lstrip().startswith("{")
            return Format.JSON if named or opens_object else Format.TEXT
        if self._head.startswith(PARQUET_MAGIC):
            return Format.PARQUET
        if self._head.startswith((FILE_MAGIC, STREAM_MAGIC)):
            return Format.ARROW
        if (named_format := format_by_name(name)) in (Format.PARQUET, Format.ARROW):
            return named_format
        if kind := binary_kind(self._head, self._encoding, name):
            advice = "unpack it, and name its folder" if "archive" in kind else "give text, JSON, CSV, Parquet or Arrow"
            raise InputError(f"{name} is {kind}: {advice}")
        if named_format != Format.CSV and NUMBERS.fullmatch(text):
            raise InputError(f"{name} holds only numbers: give --format ids if they are token ids, or --format text")
        if named_format:
            return named_format
        if looks_like_json(text, self._whole) or (options.columns.named and text.lstrip().startswith("{")):
            return Format.JSON
        table = find_table(text, self._whole, self._is_header)
        if table and (options.columns.named or (table.regular and table.separator)):
            return Format.CSV
        markup = files.without_compression(name.lower()).endswith(MARKUP_SUFFIXES) or text.startswith("<?xml")
        if markup or (table and table.header_line == 1) or looks_like_table(text, self._whole):
            self.note = f"{name} looks structured, but is read as prose. To confirm or change that, give --format."
        return Format.TEXT

    def _is_header(self, cells: Iterable[str]) -> bool:
        return self._options.columns.fit(cells) is not None

    def _decoded(self, raw: bool = False) -> Iterator[str]:
        encoding = self._options.encoding or ("utf-8" if raw and self.format == Format.TEXT else self._encoding)
        self.account["encoding"] = encoding
        return files.text_pieces(self._blocks, self._name, encoding, raw, self._changes)

    def _prose(self) -> None:
        self.pieces = self._decoded(self._options.raw)

    def _ids(self) -> None:
        self.pieces = _spelt_ids(self._decoded(), self._name)

    def _json(self) -> None:
        values = JsonValues(self._decoded(), self._name)
        self.records = values
        if values.is_array:
            text_name = self._options.columns.text or "text"
            self.records = ((at, {text_name: each} if isinstance(each, str) else each) for at, each in values)
            self.unit = "record"
            return
        first, self.records = files.with_first(values)
        value = first[1] if first else None
        if isinstance(value, dict) and (within := records_within(value)) and isinstance(within[0], dict):
            by_columns = within[0].keys() == value.keys()
            if self._is_header(within[0]) and (by_columns or not self._is_header(value)):
                self.records, self.unit = enumerate(_unwrapped(self.records), 1), "record"

    def _csv(self) -> None:
        if not self._text.strip():
            return
        if (table := find_table(self._text, self._whole, self._is_header)) is None:
            other = find_table(self._text, self._whole, lambda cells: sum(map(bool, cells)) > (len(cells) > 1))
            raise InputError(f"{self._name} {self._options.columns.lack(other.header if other else [])}")
        _, columns = self._options.columns.fit(table.header) or ("", {})
        if twice := [column for column in columns.values() if table.header.count(column) > 1]:
            raise InputError(f"{self._name} has two columns named {twice[0]!r}")
        # Where some lines end in a bare \n, no tool has changed them all, so a cell's own \r\n is meant.
        keeps_ends = self._options.raw or bool(re.search(r"(?<!\r)\n", self._text))
        first, pieces = files.with_first(self._decoded(keeps_ends))
        pieces = itertools.chain([(first or "").removeprefix("\ufeff")], itertools.islice(pieces, 1, None))
        self.account |= {"separator": table.separator, "header_line": table.header_line}
        self.records = table_records(pieces, table, self._name)

    def _arrow(self) -> None:
        self.records, self.unit = enumerate(self._arrow_rows(), 1), "row"

    def _arrow_rows(self) -> Iterator[dict[str, Any]]:
        """These formats are read out of order, so a pipe or a compressed file is copied first."""
        direct = files.is_regular(self._path) and "compression" not in self.account
        with open(self._path, "rb") if direct else tempfile.TemporaryFile() as file:
            if not direct:
                with writing(f"a copy of {self._name} in {tempfile.gettempdir()}"):
                    file.writelines(self._blocks)
                    file.seek(0)
            yield from arrow_records(file, self._name, self.format == Format.PARQUET, self._options.columns.reads)


def _unwrapped(values: Iterable[tuple[int, Any]]) -> Iterator[Any]:
    for _, value in values:
        yield from (isinstance(value, dict) and records_within(value)) or [value]


def _spelt_ids(pieces: Iterable[str], name: str) -> Iterator[np.ndarray]:
    """One sequence of whole numbers, between spaces or commas, in brackets or not."""
    rest, ended = "", False
    for piece in itertools.chain(pieces, [" "]):
        *words, rest = re.split(r"[\s,\[]+", (rest + piece).replace("]", " ] "))
        words = list(filter(None, words))
        for word in [*words, *([rest] if len(rest) > 18 else [])]:
            if word == "]":
                ended = True
            elif ended or not re.fullmatch(r"[0-9]{1,18}", word):
                found = "a second list" if ended else repr(word[:20])
                raise InputError(f"{name} should hold one sequence of token ids, and has {found}")
        yield np.array([int(word) for word in words if word != "]"], np.int64)
