"""A question's choices, and which of them its label means."""

import re
import reprlib
import string
from dataclasses import dataclass
from typing import Any

from jaxref.errors import InputError

TRUTHS = {"true": ("true", "yes"), "false": ("false", "no")}


@dataclass(frozen=True)
class Choices:
    """`names` are those that the record gives its choices, as ARC's do."""

    values: list[str | int]
    names: list[str] | None = None

    @classmethod
    def of(cls, listed: Any) -> "Choices | None":
        if isinstance(listed, list) and all(isinstance(e, dict) and e.keys() == {"text", "label"} for e in listed):
            listed = {key: [each[key] for each in listed] for key in ("text", "label")}
        names = None
        if isinstance(listed, dict) and listed.keys() == {"text", "label"}:
            listed, names = listed["text"], listed["label"]
            if not isinstance(names, list) or not isinstance(listed, list) or len(names) != len(listed):
                return None
        is_usable = isinstance(listed, list) and all(type(each) in (str, int) and each != "" for each in listed)
        if not is_usable or len(listed) < 2:
            return None
        return cls(listed, names and [str(name).strip() for name in names])

    def meant(self, label: Any, column: str, *, spelt_index: bool = False) -> int | None:
        """Test sets write no label, or -1. With `spelt_index`, digits count as a number and not as text."""
        if label is None or label != label or label == "":
            return None
        text = str(label).strip()
        number = int(found[1]) if (found := re.fullmatch(r"(-?\d{1,9})(\.0)?", text)) else None
        meanings = self._meanings(text, number, spelt_index or not isinstance(label, str))
        if len(meanings) > 1:
            raise InputError(
                f"{column!r} is {text!r}, which could mean the choices {sorted(meanings)}: "
                "write the choices as text, and the right one's index as a number"
            )
        if not meanings and number != -1:
            raise InputError(
                f"{column!r} should be an index from 0 to {len(self.values) - 1}, a choice's letter, or its text, "
                f"not {reprlib.repr(label)}"
            )
        return meanings.pop() if meanings else None

    def _meanings(self, text: str, number: int | None, is_number: bool) -> set[int]:
        texts = [str(value).strip() for value in self.values]
        named = {at for at, name in enumerate(self.names or string.ascii_uppercase[: len(texts)]) if name == text}
        indexed = {number} if number is not None and 0 <= number < len(texts) else set()
        if is_number and number is not None:
            return named | indexed | {at for at, value in enumerate(self.values) if value == number}
        if self.names and named:
            return named
        truths = {at for at, each in enumerate(texts) if each.lower().rstrip(".") in TRUTHS.get(text.lower(), ())}
        return named | indexed | {at for at, each in enumerate(texts) if each == text} or truths
