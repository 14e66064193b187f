"""Tells what a file holds, from its name and its first bytes, and opens it."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxref.corpus import files
from jaxref.corpus.arrow_records import FILE_MAGIC, PARQUET_MAGIC, STREAM_MAGIC, arrow_records
from jaxref.corpus.columns import Columns
from jaxref.corpus.compressed import without_compression
from jaxref.corpus.csv_records import find_table, table_records
from jaxref.corpus.json_records import json_values, records_within
from jaxref.corpus.protocols import Format
from jaxref.errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
SUFFIXES = dict.fromkeys(JSON_SUFFIXES, Format.JSON) | dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), Format.CSV)
SUFFIXES |= {".parquet": Format.PARQUET, ".arrow": Format.ARROW, ".feather": Format.ARROW}
MARKUP_SUFFIXES = (".xml", ".yaml", ".yml", ".toml")
JSON_OPENING = re.compile(r"""\s*(\{\s*["']|\[\s*[{"])""")
COLUMN_NAME = re.compile(r"([^\W\d][\w .-]{0,39})?")
NUMBERS = re.compile(r"[\s\[]*\d+(?:[\s,\[\]]+\d+){3,}+[\s,\[\]]*")


@dataclass(frozen=True)
class ReadOptions:
    """How files are to be read."""

    format: Format = Format.AUTO
    columns: Columns = field(default_factory=Columns)
    encoding: str | None = None
    raw: bool = False


def format_by_name(name: str) -> Format | None:
    bare = without_compression(name.lower())
    return next((kind for suffix, kind in SUFFIXES.items() if bare.endswith(suffix)), None)


class Opened:
    """One file, which has either `pieces` of text or ids, or numbered `records`. `account` says how it is read."""

    def __init__(self, path: str, name: str, options: ReadOptions, changes: set[str]) -> None:
        self._name, self._options, self._changes = name, options, changes
        self._file = file = files.InputFile(path, name, options.encoding)
        self.account: dict[str, Any] = {"file": name} | ({"compression": file.compression} if file.compression else {})
        self.pieces: Iterable[Any] | None = None
        self.records: Iterable[tuple[int, Any]] = ()
        self.unit = "line"
        if file.holds_ids:
            self.account["format"], self.pieces = "npy", file.ids()
            return
        kind = self._detected() if options.format == Format.AUTO else options.format
        self.account["format"] = str(Format.CSV if kind == Format.UNQUOTED else kind)
        if kind in (Format.PARQUET, Format.ARROW):
            self.records, self.unit = enumerate(self._arrow(kind), 1), "row"
            return
        if kind == Format.TEXT and options.raw:
            file.encoding = options.encoding or "utf-8"
        self.account["encoding"] = file.encoding
        if kind == Format.TEXT:
            self.pieces = file.text(changes, raw=options.raw)
        elif kind == Format.IDS:
            self.pieces = _spelt_ids(file.text(changes), name)
        elif kind == Format.JSON:
            self._json()
        elif file.opening.strip() or len(file.head) == files.BLOCK_BYTES:
            self._csv(quoted=kind == Format.CSV)

    def _detected(self) -> Format:
        name, head, text, options = self._name, self._file.head, self._file.opening, self._options
        if head.startswith(PARQUET_MAGIC):
            return Format.PARQUET
        if head.startswith((FILE_MAGIC, STREAM_MAGIC)):
            return Format.ARROW
        if (named_format := format_by_name(name)) in (Format.PARQUET, Format.ARROW):
            return named_format
        self._file.require_text()
        if named_format != Format.CSV and NUMBERS.fullmatch(text):
            raise InputError(f"{name} holds only numbers: give --format ids if they are token ids, or --format text")
        if named_format or JSON_OPENING.match(text):
            return named_format or Format.JSON
        table = find_table(text, self._is_header)
        if table and (options.columns.named or (table.separator and table.rows_alike)):
            return Format.CSV
        if without_compression(name.lower()).endswith(MARKUP_SUFFIXES) or text.startswith("<?xml"):
            raise InputError(f"{name} is XML, YAML or TOML: save its records as JSON, or give --format text")
        other = find_table(text, lambda cells: len(cells) > 1 and all(map(COLUMN_NAME.fullmatch, cells)))
        if (table and table.header_line == 1) or (other and other.header_line == 1 and other.rows_alike > 1):
            raise InputError(f"{name} may be a table or prose: give --format csv or --format text")
        return Format.TEXT

    def _is_header(self, cells: Iterable[str]) -> bool:
        return self._options.columns.fit(tuple(cells)) is not None

    def _json(self) -> None:
        is_array = self._file.opening.lstrip().startswith("[")
        values = json_values(self._file.text(self._changes), self._name, is_array)
        if is_array:
            text_name = self._options.columns.text or "text"
            records = ({text_name: each} if isinstance(each, str) else each for _, each in values)
            self.records, self.unit = enumerate(records, 1), "record"
            return
        first, self.records = files.with_first(values)
        value = first[1] if first else None
        if isinstance(value, dict) and (within := records_within(value)) and isinstance(within[0], dict):
            by_columns = within[0].keys() == value.keys()
            if self._is_header(within[0]) and (by_columns or not self._is_header(value)):
                self.records, self.unit = enumerate(self._unwrapped(self.records), 1), "record"

    def _unwrapped(self, values: Iterable[tuple[int, Any]]) -> Iterator[Any]:
        for _, value in values:
            within = records_within(value) if isinstance(value, dict) else None
            for key in value if within else ():
                if isinstance(value[key], str) and key != "id" and self._options.columns.reads(key):
                    raise InputError(f"{self._name} has {key!r} beside its records: put it in each, or remove it")
            yield from within or [value]

    def _csv(self, *, quoted: bool) -> None:
        text, columns = self._file.opening, self._options.columns
        if (table := find_table(text, self._is_header)) is None:
            other = find_table(text, lambda cells: sum(map(bool, cells)) > (len(cells) > 1))
            raise InputError(f"{self._name} {columns.lack(other.header if other else [])}")
        if table.rival_line:
            raise InputError(
                f"{self._name} may have its header on line {table.header_line} or on line {table.rival_line}: "
                "remove any title, and name the columns to read with --field or its like"
            )
        if twice := [column for column in table.header if table.header.count(column) > 1 and columns.reads(column)]:
            raise InputError(f"{self._name} has two columns named {twice[0]!r}")
        # Where some lines end in a bare \n, no tool has changed them all, so a cell's own \r\n is meant.
        keeps_ends = self._options.raw or bool(re.search(r"(?<!\r)\n", text))
        self.account |= {"separator": table.separator, "header_line": table.header_line}
        self.records = table_records(self._file.text(self._changes, raw=keeps_ends), table, self._name, quoted=quoted)

    def _arrow(self, kind: Format) -> Iterator[dict[str, Any]]:
        with self._file.on_disk() as path, open(path, "rb") as file:
            yield from arrow_records(file, self._name, kind == Format.PARQUET, self._options.columns.reads)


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
