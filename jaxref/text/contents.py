"""What a record can hold, other than running text."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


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


Answered = Pair | Conversation | Instruction
Content = Answered | Question
