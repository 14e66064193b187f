"""Records from JSON Lines or from a JSON array, indented or not. Only one record is held at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from jaxref.errors import InputError

# Files that were joined each bring their byte-order mark, and DOS ends a file with Ctrl-Z.
SPACE = re.compile(r"[\s\ufeff\x1a,]*")
OPENING = re.compile(r'\s*(\{\s*"|\[\s*[{"])')
LONGEST_LITERAL = 12  # an error this near the end of what was read may only be a cut through a number or an escape


def looks_like_json(head: str, whole: bool) -> bool:
    if not OPENING.match(head):
        return False
    try:
        json.JSONDecoder().raw_decode(head.lstrip())
    except json.JSONDecodeError as error:
        return _is_cut(error) and not whole
    except (ValueError, RecursionError):
        pass
    return True


def _is_cut(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated string") or error.pos > len(error.doc) - LONGEST_LITERAL


class JsonValues:
    """Each value with its line, or in an array, each element with its number."""

    def __init__(self, pieces: Iterable[str], name: str) -> None:
        self._pieces, self._name, self._decoder = iter(pieces), name, json.JSONDecoder()
        self._text, self._at, self._line = "", 0, 1
        self.is_array = self._next_character() == "["

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        count = 0
        while self.is_array and self._next_character() == "[":
            self._at += 1
            while (character := self._next_character()) != "]":
                if not character:
                    raise InputError(f"{self._name} is cut short: its JSON array does not end")
                yield (count := count + 1), self._value()
            self._at += 1
        while self._next_character():
            if self.is_array:
                raise InputError(f"{self._name}, line {self._line} is not JSON: there is more after the array's end")
            yield self._line, self._value()

    def _next_character(self) -> str:
        while True:
            self._move_to(SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _move_to(self, at: int) -> None:
        self._line += self._text.count("\n", self._at, at)
        self._at = at

    def _read_more(self) -> bool:
        """At least doubles what is held, which keeps the work on a long record linear."""
        parts, added = [self._text[self._at :]], 0
        for piece in self._pieces:
            parts.append(piece)
            if (added := added + len(piece)) > len(parts[0]):
                break
        self._text, self._at = "".join(parts), 0
        return added > 0

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                further = self._text.count("\n", self._at, error.pos)
                if _is_cut(error) and self._read_more():
                    continue
                reason = error.msg.removesuffix(" at") + (f", on line {self._line + further}" if further else "")
            except (ValueError, RecursionError):
                reason = "it is nested too deeply, or has a number that is too long"
            else:
                self._move_to(end)
                return value
            raise InputError(f"{self._name}, line {self._line} is not JSON ({reason}). --format text reads it as prose")


def records_within(value: dict[str, Any]) -> list[Any] | None:
    """The records of an object that only wraps them, as {"data": [...]} does, or that pandas wrote by columns."""
    columns = list(value.values())
    if columns and all(isinstance(each, dict) and each.keys() == columns[0].keys() for each in columns):
        if columns[0] and all(map(str.isdecimal, columns[0])):
            return [{name: column[row] for name, column in value.items()} for row in columns[0]]
        return records_within(columns[0]) if len(columns) == 1 else None
    lists = [each for each in columns if isinstance(each, list) and each and isinstance(each[0], dict)]
    return lists[0] if len(lists) == 1 else None
