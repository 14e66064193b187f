"""What a record can hold, other than running text."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

# Its content is a text, or a list of parts that are texts.
Message = dict[str, Any]
SPELT_CALLS = "spelt_calls"  # a message's tool calls as its record wrote them, for a template that has no form for them


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def followed_by(message: Message, mark: str) -> Message:
    """With `mark` after its last word, where a template that trims the content leaves it."""
    if not isinstance(content := message["content"], str):
        last = followed_by({"content": content[-1]["text"]}, mark)["content"]
        return message | {"content": [*content[:-1], content[-1] | {"text": last}]}
    return message | {"content": content.rstrip() + mark + content[len(content.rstrip()) :]}


@dataclass(frozen=True, eq=False)
class Masked:
    """Token ids, of which only some are scored."""

    ids: np.ndarray
    scored: np.ndarray


@dataclass(frozen=True)
class Pair:
    prompt: str
    answer: str


@dataclass(frozen=True)
class Conversation:
    """The assistant's turns count from `first_scored` on. `variables`, such as `tools`, go to the template."""

    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)
    first_scored: int = 0

    @property
    def scored(self) -> list[int]:
        """The indices of the messages that count."""
        turns = list(enumerate(self.messages))[self.first_scored :]
        return [index for index, each in turns if each["role"] == "assistant" and each.get("weight") != 0]

    def answered(self, answer: str) -> "Conversation":
        reply = {"role": "assistant", "content": answer}
        return Conversation([*self.messages, reply], self.variables, len(self.messages))


@dataclass(frozen=True)
class Instruction:
    """Alpaca's record: a conversation if the model has a chat template, and otherwise a prompt with headings."""

    instruction: str
    input: str
    output: str
    system: str = ""

    def as_conversation(self) -> Conversation:
        turns = {"system": self.system, "user": "\n\n".join(filter(None, [self.instruction, self.input]))}
        return Conversation([{"role": role, "content": text} for role, text in turns.items() if text]).answered(
            self.output
        )

    def as_pair(self) -> Pair:
        given = self.input and f"### Input:\n{self.input}"
        parts = [self.system, f"### Instruction:\n{self.instruction}", given, "### Response:\n"]
        return Pair("\n\n".join(filter(None, parts)), self.output)


@dataclass(frozen=True)
class Question:
    prompt: str | Conversation
    choices: list[str]
    label: int | None


Answered = Pair | Conversation | Instruction | Masked
Content = Answered | Question
