"""Records from CSV and TSV. The header is the row that names columns that we know, which also shows the separator."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jaxref.errors import InputError

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"  # for a single column, whose commas are text
TITLE_ROWS = 20  # how many rows may stand above the header
LONGEST_CELL = 1 << 28
LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
NAME = re.compile(r"[^\W\d][\w .-]{0,39}")


@dataclass(frozen=True)
class Table:
    dialect: dict[str, Any]
    header: list[str]
    header_line: int
    regular: bool  # whether the first rows parse, and all are as wide as the header

    @property
    def separator(self) -> str | None:
        return None if self.dialect["delimiter"] == NO_SEPARATOR else self.dialect["delimiter"]


def find_table(head: str, whole: bool, is_header: Callable[[Sequence[str]], bool]) -> Table | None:
    """The likeliest reading of a file that begins with `head`."""
    tables = filter(None, (_table(head, whole, dialect, is_header) for dialect in _dialects(head)))
    return max(tables, key=lambda table: (table.separator is not None, table.regular, len(table.header)), default=None)


def looks_like_table(head: str, whole: bool) -> bool:
    """Whether it has a header of any names, and rows to match."""
    table = find_table(head, whole, lambda cells: len(cells) > 1 and all(map(NAME.fullmatch, cells)))
    plain = table is not None and not table.dialect["skipinitialspace"]
    return bool(table and plain and table.regular and table.header_line == 1 and len(set(LINE.findall(head))) > 2)


def _dialects(head: str) -> Iterator[dict[str, Any]]:
    """The commonest first, since it wins a tie."""
    for separator, spaced in itertools.product(SEPARATORS + NO_SEPARATOR, (False, True)):
        plain = {"delimiter": separator, "skipinitialspace": spaced, "strict": True}
        yield plain
        if '\\"' in head:
            yield plain | {"escapechar": "\\"}
        if separator == "\t":
            yield plain | {"quoting": csv.QUOTE_NONE}


def _table(head: str, whole: bool, dialect: dict[str, Any], is_header: Callable[[Sequence[str]], bool]) -> Table | None:
    lines = io.StringIO(head, newline="")
    for number, line in enumerate(itertools.islice(lines, TITLE_ROWS + 1), 1):
        # Line by line, since a title may hold a lone quote.
        with contextlib.suppress(csv.Error):
            header = next(csv.reader([line], **dialect), [])
            single, spaced = dialect["delimiter"] == NO_SEPARATOR, f"{dialect['delimiter']} " in line
            if (len(header) > 1 or single) and spaced == dialect["skipinitialspace"] and is_header(header):
                return Table(dialect, header, number, _is_regular(lines, whole, dialect, len(header)))
    return None


def _is_regular(lines: Iterable[str], whole: bool, dialect: dict[str, Any], width: int) -> bool:
    widths = []
    try:
        for row in csv.reader(lines, **dialect):
            widths += [len(row)] if "".join(row).strip() else []
    except csv.Error as error:
        if whole or "unexpected end" not in str(error):
            return False
        widths.append(width)
    return bool(widths) and set(widths if whole else widths[:-1]) <= {width}


def table_records(pieces: Iterable[str], table: Table, name: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not empty, with the line on which it begins."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    rows = csv.reader(itertools.islice(_lines(pieces), table.header_line, None), **table.dialect)
    width = len(table.header)
    while True:
        line = table.header_line + rows.line_num + 1
        try:
            row = next(rows, None)
        except csv.Error as error:
            raise InputError(f"{name}, line {line} is not valid CSV ({error}): check the row's quotes") from None
        if row is None:
            return
        if "".join(row[width:]).strip():
            raise InputError(
                f"{name}, line {line} has {len(row)} cells, and the header has {width}: "
                f"put quotes around a cell that holds {table.separator!r}"
            )
        # Files that were joined repeat their header, and one pasted from Markdown ends in its fence.
        repeated = width > 1 and [cell.lstrip("\ufeff") for cell in row] == table.header
        if "".join(row).strip(" \t\x1a") not in ("", "```") and not repeated:
            yield line, dict(zip(table.header, row + [""] * width, strict=False))


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    """With their ends. The other separators that `splitlines` knows are text."""
    held: list[str] = []
    for piece in pieces:
        held.append(piece)
        if "\n" in piece or "\r" in piece:
            *lines, last = LINE.findall("".join(held))
            yield from lines
            held = [last]
    yield from LINE.findall("".join(held))
