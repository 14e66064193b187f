"""Records from JSON Lines or from a JSON array, indented or not. Only one record is held at a time.

Python's own decoder reads each. ijson replaces half a surrogate pair in silence, and refuses the NaN that Python
writes.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from jaxref.errors import InputError

# Files that were joined each bring their byte-order mark, and DOS ends a file with Ctrl-Z.
SPACE = re.compile(r"[\s\ufeff\x1a,]*")
LONGEST_LITERAL = 12  # an error this near the end of what was read may only be a cut through a number or an escape


def json_values(pieces: Iterator[str], name: str, is_array: bool) -> Iterator[tuple[int, Any]]:
    """Each value with its line, or each element of an array."""
    decoder, text, at, line, inside = json.JSONDecoder(object_pairs_hook=_object), "", 0, 1, False
    while True:
        start = SPACE.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if is_array and text.startswith("]" if inside else "[", at):
            inside, at = not inside, at + 1
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated string") or error.pos > len(text) - LONGEST_LITERAL
            if is_cut and (more := _at_least(len(text) - at, pieces)):  # doubling keeps a long record's work linear
                text, at = text[at:] + more, 0
                continue
            if at == len(text):
                break
            further = text.count("\n", at, error.pos)
            reason = error.msg.removesuffix(" at") + (f", on line {line + further}" if further else "")
            raise InputError(f"{name}, line {line} is not JSON ({reason}). --format text reads it as prose") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}, line {line} is not JSON that can be read: {error}") from None
        yield line, value
        line, at = line + text.count("\n", at, end), end
    if inside:
        raise InputError(f"{name} is cut short: its JSON array does not end")


def _at_least(count: int, pieces: Iterator[str]) -> str:
    parts = []
    while count >= 0 and (piece := next(pieces, None)) is not None:
        parts.append(piece)
        count -= len(piece)
    return "".join(parts)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last of two values in silence."""
    found = dict(pairs)
    if len(found) < len(pairs) and (
        lost := [key for key, value in pairs if found[key] is not value and found[key] != value]
    ):
        raise ValueError(f"it has two values for {lost[0]!r}")
    return found


def records_within(value: dict[str, Any]) -> list[Any] | None:
    """The records of an object that only wraps them, as {"data": [...]} does, or that pandas wrote by columns."""
    columns = list(value.values())
    if columns and all(isinstance(each, dict) and each.keys() == columns[0].keys() for each in columns):
        if columns[0] and all(map(str.isdecimal, columns[0])):
            return [{name: column[row] for name, column in value.items()} for row in columns[0]]
        return records_within(columns[0]) if len(columns) == 1 else None
    lists = [each for each in columns if isinstance(each, list) and each and isinstance(each[0], dict)]
    return lists[0] if len(lists) == 1 else None
