"""From the values in a record's columns to what they mean."""

import re
import reprlib
import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxref.corpus.columns import MASKS, folded
from jaxref.corpus.messages import message_of, parsed
from jaxref.errors import InputError
from jaxref.text.contents import Content, Conversation, Instruction, Masked, Message, Pair, Question, text_of

IGNORED_LABEL = -100
# NumPy prints an array without commas.
PRINTED_ARRAY = re.compile(r"\s*\[([-\d\s]*)\]\s*")
# These arguments of transformers' `apply_chat_template` are not variables of the template.
NOT_VARIABLES = ("messages", "chat_template", "add_generation_prompt", "continue_final_message")
LISTED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
TRUTHS = {"true": ("true", "yes"), "false": ("false", "no")}


class Record:
    """`columns` names the column of each part. In `cells`, which are CSV's, lists and numbers are spelt as text."""

    def __init__(self, values: Mapping[str, Any], columns: Mapping[str, str], *, cells: bool = False) -> None:
        self._columns, self._cells = columns, cells
        self._values = {part: plain(values[column]) for part, column in columns.items()}

    @property
    def id(self) -> Any:
        value = self._values.get("id")
        return value if isinstance(value, str | int | None) else str(value)

    def content(self, kind: str) -> Content | str | np.ndarray:
        match kind:
            case "text" if self._holds_messages("text"):
                return self._conversation("text")
            case "text" | "ids":
                return self._running(kind)
            case "messages":
                return self._conversation("messages")
            case "choices":
                return self._question()
            case "alpaca":
                if self._structure("history"):
                    raise self._wrong("history", "empty (write earlier turns as 'messages')")
                return Instruction(*map(self._text, ("instruction", "input", "output", "system")))
        if not self._holds_messages("prompt"):
            self._require_no_chat()
            return Pair(self._text("prompt"), self._text("answer", needed="answer" in self._values))
        asked = self._conversation("prompt")
        if "answer" not in self._values:
            return asked
        if not self._holds_messages("answer"):
            return asked.answered(self._text("answer", needed=True))
        return Conversation(asked.messages + self._messages("answer"), asked.variables, len(asked.messages))

    def _wrong(self, part: str, expected: str) -> InputError:
        found = "null" if self._values[part] is None else reprlib.repr(self._values[part])
        return InputError(f"{self._columns[part]!r} should be {expected}, not {found}")

    def _running(self, part: str) -> str | np.ndarray | Masked:
        value, are_ids = self._values[part], part == "ids" or folded(self._columns[part]) == "input_ids"
        if isinstance(value, str) and not are_ids:
            return self._text(part)
        ids = listed_numbers(value)
        if ids is None or not all(type(token) is int and abs(token) < 1 << 63 for token in ids):
            raise self._wrong(part, "a list of token ids" if are_ids else "text or a list of token ids")
        return self._masked(np.array(ids, np.int64))

    def _masked(self, ids: np.ndarray) -> np.ndarray | Masked:
        """Without padding, or anything else that follows the last scored token."""
        attended = self._mask("attention_mask", ids)
        if len(real := np.flatnonzero(attended)) and not attended[real[0] : real[-1]].all():
            raise self._wrong("attention_mask", "one run of ones, with padding only around it")
        scored = np.all([attended, *(self._mask(name, ids) for name in MASKS)], axis=0)
        kept = slice(real[0], np.flatnonzero(scored)[-1] + 1) if scored.any() else slice(0)
        return ids[kept] if scored[kept].all() else Masked(ids[kept], scored[kept])

    def _mask(self, part: str, ids: np.ndarray) -> np.ndarray:
        value = self._values.get(part)
        if value in (None, "") or (part == "labels" and isinstance(parsed(value), int | float)):  # a class's number
            return np.ones(len(ids), bool)
        on, off = (ids, IGNORED_LABEL) if part == "labels" else (1, 0)
        mask = np.array(listed_numbers(value))
        if mask.shape != ids.shape or not ((mask == on) | (mask == off)).all():
            each = f"its own id or {IGNORED_LABEL}" if part == "labels" else "0 or 1"
            raise self._wrong(part, f"{each} for each of the {len(ids)} tokens")
        return mask != off

    def _require_no_chat(self) -> None:
        """A prompt that is plain text goes through no template, so these would have no place."""
        for part in ("system", "tools", "documents", "chat_template_kwargs"):
            if (value := self._structure(part)) and value == value and str(value) not in self._text("prompt"):
                raise InputError(
                    f"it has {self._columns[part]!r} beside a prompt that is plain text: "
                    "write it in the prompt, or give the prompt as a list of messages"
                )

    def _text(self, part: str, *, needed: bool = False) -> str:
        value = self._values.get(part)
        if value is None and not needed:
            return ""
        if type(value) is not int and not isinstance(value, str):
            raise self._wrong(part, "text")
        try:
            str(value).encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{self._columns[part]!r} has half a surrogate pair at character {error.start}") from None
        return str(value)

    def _structure(self, part: str) -> Any:
        """A list or an object, which a table may spell in JSON or as Python prints it."""
        return parsed(self._values.get(part))

    def _holds_messages(self, part: str) -> bool:
        value = self._values[part]
        if self._cells and LISTED_MESSAGES.match(value) and value.rstrip().endswith("]"):
            return True
        return isinstance(value, list) and bool(value) and isinstance(value[0], dict)

    def _messages(self, part: str) -> list[Message]:
        if not isinstance(turns := self._structure(part), list) or not turns:
            raise self._wrong(part, "a list of messages")
        return [message_of(turn, at) for at, turn in enumerate(turns, 1)]

    def _conversation(self, part: str) -> Conversation:
        messages, variables = self._messages(part), self._structure("chat_template_kwargs") or {}
        if (system := self._text("system")) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        if system and text_of(messages[0]).strip() != system.strip():
            raise InputError(f"it has {self._columns['system']!r}, and another system message in its conversation")
        if not isinstance(variables, dict):
            raise self._wrong("chat_template_kwargs", "an object")
        if reserved := [name for name in NOT_VARIABLES if variables.get(name)]:
            raise InputError(f"its chat_template_kwargs set {reserved[0]!r}, which a record cannot choose")
        for name in ("tools", "documents"):
            if listed := self._structure(name):
                if not isinstance(listed, list):
                    raise self._wrong(name, "a list")
                if variables.get(name) not in (None, listed):
                    raise InputError(f"it has {name!r}, and others in its chat_template_kwargs")
                variables = variables | {name: list(map(parsed, listed))}
        return Conversation(messages, variables)

    def _question(self) -> Question:
        if (choices := Choices.of(self._structure("choices"))) is None:
            raise self._wrong("choices", "a list of two or more texts that are not empty")
        part, column = "prompt" if "prompt" in self._values else "messages", self._columns.get("label", "")
        if not (is_chat := part == "messages" or self._holds_messages(part)):
            self._require_no_chat()
        label = choices.meant(self._values.get("label"), column, spelt_index=self._cells and folded(column) == "label")
        return Question(self._conversation(part) if is_chat else self._text(part), [*map(str, choices.values)], label)


@dataclass(frozen=True)
class Choices:
    """A question's choices, and which of them a label means. `names` are the record's own for them, as in ARC."""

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


def listed_numbers(value: Any) -> list[Any] | None:
    """None unless it is a list of numbers, or spells one."""
    if isinstance(value, str) and (printed := PRINTED_ARRAY.fullmatch(value)):
        value = f"[{','.join(printed[1].split())}]"
    listed = plain(parsed(value))
    return listed if isinstance(listed, list) and all(isinstance(each, int | float) for each in listed) else None


def plain(value: Any) -> Any:
    """Records in Python may hold tuples, and the arrays and numbers of NumPy or torch."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: item.tolist() if hasattr(item, "tolist") else item for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item.tolist() if hasattr(item, "tolist") else item for item in value]
    return value
