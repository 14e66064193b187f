"""Finds the assistant's turns in a rendered conversation.

A template's `generation` tags say where they are. Without those, a turn begins where its header ends, and ends where
the conversation up to it does. But some templates write a turn differently once others follow it, as when they drop
its reasoning. Then the messages around it are tagged, and the turn is found between the tags.
"""

import itertools
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxref.errors import InputError
from jaxref.text.contents import Message, followed_by

Span = tuple[int, int]


@dataclass(frozen=True)
class Turns:
    """`tag` is a character that the conversation lacks."""

    render: Callable[..., str]
    messages: Sequence[Message]
    markers: re.Pattern[str]
    tag: str

    def require_all_written(self, prompting: bool) -> None:
        """Some templates have no place for a role. Words beside a tool call are reasoning, which they may drop."""
        text = self.render(self._numbered(), prompting)
        for index, message in enumerate(self.messages):
            if message["content"] and not message.get("tool_calls") and self._number(index) not in text:
                raise InputError(f"the chat template leaves out message {index + 1}, of the role {message['role']!r}")

    def generated(self, text: str, scored: Sequence[int]) -> list[Span]:
        """What the `generation` tags enclose, of the messages whose indices are `scored`."""
        plain, spans = self._enclosed(self.messages)
        if plain != text:
            raise InputError("the chat template changes what its generation tags enclose, so they mark no place")
        answers = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        if not spans or answers == list(scored):
            return spans
        numbered, again = self._enclosed(self._numbered())
        places = {
            at: numbered.find(self._number(at)) for at, each in enumerate(self.messages) if each["role"] != "system"
        }
        verdicts = []
        for start, end in again:
            before = max((at for at, place in places.items() if 0 <= place < start), default=0)
            after = min((at for at, place in places.items() if place >= end), default=len(self.messages))
            owners = [at for at in answers if start <= places[at] < end] or [
                at for at in answers if before <= at <= after
            ]
            verdicts.append({at in scored for at in owners})
        if len(again) != len(spans) or any(len(each) > 1 for each in verdicts):
            raise InputError("the chat template's generation tags do not part the turns to score from the others")
        return [span for span, verdict in zip(spans, verdicts, strict=True) if True in verdict]

    def inferred(self, text: str, scored: Sequence[int]) -> list[Span]:
        """For a template without `generation` tags."""
        if not (scored := [index for index in scored if index]):
            return []
        asked = self.messages[: next(at for at, each in enumerate(self.messages) if at and each["role"] == "assistant")]
        closing, trailer = self._endings(asked)
        prompt, header = self.render(asked, True), self._header(asked)
        # Some templates have no prompt for a turn, and some leave the space after it to the turn.
        falls_short = prompt == self.render(asked, False) or header.removeprefix(prompt).isspace()
        opening = self._header if falls_short else lambda messages: self.render(messages, True)
        spans, whole = [], text.removesuffix(trailer)
        for index in scored:
            prompt = opening(self.messages[:index])
            through = self.render(self.messages[: index + 1], False).removesuffix(trailer)
            if through.startswith(prompt) and whole.startswith(through):
                start, end = len(prompt), len(through)
            else:
                start, end = self._between_tags(index, text, opening, trailer)
            # A model stops at the marker, and never writes the line end that follows it.
            words = text[start:end].rstrip()
            closed = closing.strip() or any(found.end() == len(words) for found in self.markers.finditer(words))
            spans.append((start, start + len(words) if closed else end))
        return spans

    def _number(self, index: int) -> str:
        return f"{self.tag}{index}{self.tag}"

    def _numbered(self) -> list[Message]:
        return [
            followed_by(each, self._number(at)) if each["content"] else each for at, each in enumerate(self.messages)
        ]

    def _enclosed(self, messages: Sequence[Message]) -> tuple[str, list[Span]]:
        edge = f"{self.tag}edge{self.tag}"
        pieces = self.render(messages, False, edge).split(edge)
        ends = list(itertools.accumulate(map(len, pieces)))[:-1]
        return "".join(pieces), list(zip(ends[::2], ends[1::2], strict=False))

    def _header(self, asked: Sequence[Message]) -> str:
        """All that stands before the words of a plain answer."""
        return self.render([*asked, {"role": "assistant", "content": self.tag}], False).rpartition(self.tag)[0]

    def _endings(self, asked: Sequence[Message]) -> tuple[str, str]:
        """What closes any turn, and what follows that only at the end of a conversation, as Phi-3's EOS does."""
        answer, more = ({"role": role, "content": self.tag} for role in ("assistant", "user"))
        begins, _, last = self.render([*asked, answer], False).rpartition(self.tag)
        between = self.render([*asked, answer, more], False).partition(self.tag)[2].rpartition(self.tag)[0]
        pieces = [
            re.findall(rf"{self.markers.pattern}|\s|(?:(?!{self.markers.pattern})\S)+", e) for e in (last, between)
        ]
        shared = pieces[0][: _length_in_common(*pieces)]
        # A marker with which the conversation begins opens the next turn.
        leading = re.match(rf"(?:{self.markers.pattern}|\s)*", begins)
        while leading and shared and shared[-1].strip() and shared[-1] in leading[0] and "".join(shared[:-1]).strip():
            shared.pop()
        rest = last[len(closing := "".join(shared)) :]
        return (closing, rest) if closing.strip() else (last, "")

    def _between_tags(self, index: int, text: str, opening: Callable[[Sequence[Message]], str], trailer: str) -> Span:
        render, messages, markers, tag = self.render, self.messages, self.markers, self.tag
        unclear = InputError(
            f"the chat template does not show where the assistant's message {index + 1} lies in its text"
        )

        def tagged(at: int, among: Sequence[Message]) -> list[Message]:
            return [*among[:at], followed_by(among[at], tag), *among[at + 1 :]]

        def place_of(at: int) -> int:
            marked = render(tagged(at, messages), False)
            if tag not in marked or marked.replace(tag, "") != text:
                raise unclear
            return marked.rindex(tag)

        anchor, before = place_of(index - 1), tagged(index - 1, messages)
        start = anchor + _length_in_common(opening(before[:index]).rpartition(tag)[2], text[anchor:])
        start = next((e.start() for e in markers.finditer(text, anchor) if e.start() < start < e.end()), start)
        if index == len(messages) - 1:
            return start, len(text.removesuffix(trailer))
        # It ends at the last marker before the next message that can close a turn, whether or not it is the final one.
        own = render(before[: index + 1], False).rpartition(tag)[2].removesuffix(trailer)
        plain = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
        after = render(tagged(1, plain), False).partition(tag)[2].lstrip()
        closers = {each for each in markers.findall(own) if own.rstrip().endswith(each)}
        closers |= {found[0]} if (found := markers.match(after)) else set()
        ends = [each.end() for each in markers.finditer(text, start, place_of(index + 1)) if each[0] in closers]
        if not ends:
            raise unclear
        return start, ends[-1]


def _length_in_common(first: Sequence[str], second: Sequence[str]) -> int:
    """How many items agree before the first that differs."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))
