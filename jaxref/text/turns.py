"""Finds the assistant's turns in a rendered conversation. Templates do not say where they are.

A turn begins where the prompt for it ends, and ends where the conversation up to it does. But some templates write a
turn differently once others follow it, as when they drop its reasoning. Then the messages around it are tagged, and
the turn is found between the tags.
"""

import itertools
import operator
import re
from collections.abc import Callable, Sequence

from jaxref.errors import InputError
from jaxref.text.contents import Message

Render = Callable[[Sequence[Message], bool], str]


def assistant_spans(
    render: Render, messages: Sequence[Message], text: str, first: int, markers: re.Pattern[str], tag: str
) -> list[tuple[int, int]]:
    """Of each turn from the message `first` on, in `text`. `tag` is a character that the text lacks."""
    spans = []
    for index in range(max(first, 1), len(messages)):
        if messages[index]["role"] != "assistant":
            continue
        prompt = render(messages[:index], True)
        through = text if index == len(messages) - 1 else render(messages[: index + 1], False)
        if through.startswith(prompt) and text.startswith(through):
            start, end = len(prompt), len(through)
        else:
            start, end = _between_tags(render, messages, index, text, markers, tag)
        # A model stops at the marker, and never writes the line end that follows it.
        words = text[start:end].rstrip()
        closed = any(found.end() == len(words) for found in markers.finditer(words))
        spans.append((start, start + len(words) if closed else end))
    return spans


def _between_tags(
    render: Render, messages: Sequence[Message], index: int, text: str, markers: re.Pattern[str], tag: str
) -> tuple[int, int]:
    unclear = InputError(f"the chat template does not show where the assistant's message {index + 1} lies in its text")

    def tagged(at: int, among: Sequence[Message]) -> list[Message]:
        words = among[at]["content"].rstrip()
        content = words + tag + among[at]["content"][len(words) :]
        return [*among[:at], among[at] | {"content": content}, *among[at + 1 :]]

    def place_of(at: int) -> int:
        marked = render(tagged(at, messages), False)
        if tag not in marked or marked.replace(tag, "") != text:
            raise unclear
        return marked.rindex(tag)

    anchor, before = place_of(index - 1), tagged(index - 1, messages)
    opening = render(before[:index], True).rpartition(tag)[2]
    start = anchor + _length_in_common(opening, text[anchor:])
    start = next((each.start() for each in markers.finditer(text, anchor) if each.start() < start < each.end()), start)
    if index == len(messages) - 1:
        return start, len(text)
    # It ends at the last marker before the next message that can close a turn, whether or not it is the final one.
    own = render(before[: index + 1], False).rpartition(tag)[2]
    plain = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    after = render(tagged(1, plain), False).partition(tag)[2].lstrip()
    closers = {each for each in markers.findall(own) if own.rstrip().endswith(each)}
    closers |= {found[0]} if (found := markers.match(after)) else set()
    ends = [each.end() for each in markers.finditer(text, start, place_of(index + 1)) if each[0] in closers]
    if not ends:
        raise unclear
    return start, ends[-1]


def _length_in_common(first: str, second: str) -> int:
    """How many characters agree before the first that differs."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))
