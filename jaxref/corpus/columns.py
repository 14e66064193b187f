"""Which of a record's columns to read, and so what kind of record it is."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from jaxref.errors import InputError

# Trainers' names for the columns that say which token ids count.
MASKS = ("labels", "completion_mask", "assistant_masks", "loss_mask")
USUAL_NAMES = {
    "text": ("text",),
    "ids": ("input_ids",),
    "prompt": ("prompt",),
    "answer": ("answer", "completion"),
    "messages": ("messages", "conversations", "conversation"),
    "choices": ("choices",),
    "label": ("label", "answer", "answerKey"),
    "id": ("id",),
    **{name: (name,) for name in ("instruction", "input", "output", "system", "history")},
    **{name: (name,) for name in ("tools", "documents", "chat_template_kwargs", "attention_mask", *MASKS)},
}
_OF_CHAT = ("system", "tools", "documents", "chat_template_kwargs")
_OF_IDS = ("attention_mask", *MASKS)
# Each kind of record with the parts that it needs, and those that it may have. The first that fits is taken.
KINDS = (
    *(("ids", ("ids", mask), _OF_IDS) for mask in MASKS),
    ("choices", ("prompt", "choices"), ("label", *_OF_CHAT)),
    ("choices", ("messages", "choices"), ("label", *_OF_CHAT)),
    ("prompt", ("prompt", "answer"), _OF_CHAT),
    ("messages", ("messages",), _OF_CHAT),
    ("alpaca", ("instruction", "output"), ("input", "system", "history")),
    ("text", ("text",), _OF_IDS),
    ("ids", ("ids",), _OF_IDS),
)
# Where only the prompt is wanted, a record need have no answer.
PROMPT_KINDS = (
    *KINDS[:-2],
    ("prompt", ("prompt",), _OF_CHAT),
    ("alpaca", ("instruction",), ("input", "system", "history")),
    *KINDS[-2:],
)


@dataclass(frozen=True)
class Columns:
    """The columns that the user named. Letter case, and spaces around a name, do not matter."""

    text: str | None = None
    prompt: str | None = None
    answer: str | None = None
    messages: str | None = None
    choices: str | None = None
    label: str | None = None
    id: str | None = None

    every_kind = KINDS
    wanted = "'prompt' with 'answer'", "--prompt-field and --answer-field"

    def __post_init__(self) -> None:
        if self.named and not self._kinds:
            raise InputError(f"{' and '.join(map(flag_of, self.named))} do not go together: no record has them all")

    @functools.cached_property
    def named(self) -> dict[str, str]:
        return {each.name: name for each in fields(self) if (name := getattr(self, each.name)) is not None}

    @functools.cached_property
    def _kinds(self) -> list[tuple[str, tuple[str, ...], tuple[str, ...]]]:
        return [kind for kind in self.every_kind if self.named.keys() <= {"id", *kind[1], *kind[2]}]

    def reads(self, column: str) -> bool:
        return any(self._find(part, [column]) is not None for part in USUAL_NAMES)

    @functools.lru_cache(maxsize=256)  # noqa: B019  # it keeps only a few names alive
    def fit(self, columns: tuple[str, ...], *, choices: bool = True) -> tuple[str, dict[str, str]] | None:
        """The kind of a record with these columns, and the column of each of its parts."""
        for kind, needed, optional in self._kinds:
            found = {part: self._find(part, columns) for part in (*needed, *optional, "id")}
            parts = {part: column for part, column in found.items() if column is not None}
            if parts.keys() >= {*needed, *self.named} and (choices or kind != "choices"):
                return kind, parts
        return None

    def _find(self, part: str, columns: Iterable[str]) -> str | None:
        for name in [self.named[part]] if part in self.named else USUAL_NAMES[part]:
            alike = [column for column in columns if folded(column) == folded(name)]
            if alike:
                return name if name in alike else alike[0]
        return None

    def lack(self, columns: Iterable[Any]) -> str:
        """Says that these columns make no record."""
        columns = list(columns)
        known = ", ".join(repr(column)[:40] for column in columns[:8]) or "none"
        for part, name in self.named.items():
            if self._find(part, columns) is None:
                return f"has no field {name!r}, which {flag_of(part)} names. It has {known}"
        return (
            f"has no field 'text', 'messages', or {self.wanted[0]}: choose columns with --field, "
            f"--messages-field, or {self.wanted[1]}, or read prose with --format text. It has {known}"
        )


class PromptColumns(Columns):
    every_kind = PROMPT_KINDS
    wanted = "'prompt'", "--prompt-field"


def flag_of(part: str) -> str:
    return "--field" if part == "text" else f"--{part}-field"


def filled(record: Mapping[str, Any]) -> list[str]:
    return [name for name, value in record.items() if value is not None and not (isinstance(value, str) and not value)]


def folded(name: Any) -> str:
    return str(name).strip().casefold()
