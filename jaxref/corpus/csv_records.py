"""Records from CSV and TSV. The header is the row that names columns that we know, which also shows the separator."""

import importlib.util
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jaxref.errors import InputError

NO_SEPARATOR = "\x1f"  # for a single column, whose commas are text
TITLE_ROWS = 20  # how many rows may stand above the header
LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
ABOUT_QUOTES = "check its quotes, or give --format unquoted if all quotes are plain text"

# The limit on a cell's length belongs to the module, so we raise it in an instance that nobody else uses.
_spec: Any = importlib.util.find_spec("_csv")
csv: Any = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(csv)
csv.field_size_limit(1 << 28)


@dataclass(frozen=True)
class Table:
    separator: str | None
    spaced: bool  # whether a space follows each separator, as it does in the header
    header: list[str]
    header_line: int
    rival_line: int | None  # another line that may be the header
    rows_alike: int  # how many of the first rows are as wide as the header, or 0 if most are not


def find_table(opening: str, is_header: Callable[[Sequence[str]], bool]) -> Table | None:
    lines = LINE.findall(opening)
    found = []
    for at, line in enumerate(lines[: TITLE_ROWS + 1]):  # line by line, since a title may hold a lone quote
        for separator in [*(each for each in ",;\t|" if each in line), None]:
            later = next(_rows([line], separator))[1:]
            spaced = any(later) and all(cell.startswith(" ") for cell in later if cell)
            header = next(_rows([line], separator, spaced))
            if (later or not separator) and is_header(header):
                found.append((at, separator, spaced, header))
    if not found:
        return None
    at, separator, spaced, header = min(found, key=lambda each: (each[0], -len(each[3])))
    if separator:  # below a full row, this may be a row that happens to hold a column's name
        above = next(_rows(lines[at - 1 : at], separator), [])
        rival = at if len(above) == len(header) and all(map(str.strip, above)) else None
    else:
        rival = next((other + 1 for other, separated, *_ in found if separated), None)
    widths = [len(row) for row in _rows(lines[at + 1 :], separator, spaced) if row]
    alike = widths.count(len(header))
    return Table(separator, spaced, header, at + 1, rival, alike if 2 * alike >= len(widths) else 0)


def _rows(lines: Iterable[str], separator: str | None, spaced: bool = False, **dialect: Any) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator or NO_SEPARATOR, skipinitialspace=spaced, **dialect)


def table_records(
    pieces: Iterable[str], table: Table, name: str, *, quoted: bool
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not empty, with the line on which it begins."""
    parsed, written = itertools.tee(itertools.islice(_lines(pieces), table.header_line, None))
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    rows: Any = _rows(parsed, table.separator, table.spaced, strict=True, quoting=quoting)
    line = table.header_line + 1
    try:
        for row in rows:
            lines = list(itertools.islice(written, table.header_line + rows.line_num + 1 - line))
            # Files that were joined repeat their header, and one pasted from Markdown ends in its fence.
            repeated = table.separator and [cell.lstrip("\ufeff") for cell in row] == table.header
            if "".join(row).strip(" \t\x1a") and row != ["```"] and not repeated:
                if doubt := _doubt(row, lines, table):
                    raise InputError(f"{name}, line {line} {doubt}")
                yield line, dict(zip(table.header, row, strict=False))
            line += len(lines)
    except csv.Error as error:
        raise InputError(f"{name}, line {line} is not valid CSV ({error}): {ABOUT_QUOTES}") from None


def _doubt(row: list[str], lines: list[str], table: Table) -> str | None:
    """Why a row, which was written as `lines`, may not be what was meant."""
    separator, width = table.separator or NO_SEPARATOR, len(table.header)
    counts = f"has {len(row)} cell{'s' * (len(row) > 1)}, and the header has {width}"
    if "".join(row[width:]).strip():
        return f"{counts}: put quotes around a cell that holds {separator!r}"
    if any(table.header[len(row) :]):
        return f"{counts}: the row is cut short, or a cell with a line break lacks its quotes"
    # The commas of prose are followed by a space, so they do not make its lines look like rows.
    between = re.compile(re.escape(separator) + ("" if separator == "\t" or table.spaced else "(?! )"))
    if len(lines) > 1 and {len(between.findall(each)) + 1 for each in lines if each.strip()} == {width} != {1}:
        return f"has a quote that joins {len(lines)} lines, though each looks like a row: {ABOUT_QUOTES}"
    if table.spaced and f"{separator}  " in re.sub(r'"[^"]*"', '""', "".join(lines)):
        return "has a cell that may begin with a space or be padded: put quotes around it"
    return None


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
