"""From a conversation to its tokens. Only the template and the assistant can write a marker such as <|im_end|>."""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tokenizers

from jaxref.errors import InputError
from jaxref.text.contents import SPELT_CALLS, Conversation, Message
from jaxref.text.template import REASONING_KEYS, Template
from jaxref.text.tokenising import byte_sizes
from jaxref.text.tokenizer import Tokenizer, encoding_of
from jaxref.text.turns import Turns

PRIVATE_USE = range(0xE000, 0xF900)
STAND_IN = "\U0010fffe\U0010ffff"  # for the marker before a stretch of text, which decides whether it gets a space


class Chat:
    """`sources` are the model's templates by name, and `tokens` such variables as `bos_token`."""

    def __init__(
        self, tokenizer: Tokenizer, sources: dict[str, str], tokens: dict[str, str], now: datetime.datetime | None
    ) -> None:
        self._tokenizer = tokenizer
        self.templates = {name: Template(source, tokens, now) for name, source in sources.items()}
        # Qwen's <think> is not flagged as special. Nor is Gemma's <table>, but no template writes that.
        self._markers = {
            number: token
            for number, token in tokenizer.backend.get_added_tokens_decoder().items()
            if token.special or (token.content.strip() and any(token.content in each for each in sources.values()))
        }
        self._any_marker = _any_of(token.content for token in self._markers.values())

    def template(self, variables: dict[str, Any]) -> Template:
        name = "tool_use" if variables.get("tools") and "tool_use" in self.templates else "default"
        if name not in self.templates:
            raise InputError(f"the model has the chat templates {', '.join(self.templates)}, and none is its default")
        return self.templates[name]

    def prompt(self, conversation: Conversation) -> np.ndarray:
        """The tokens that ask for the assistant's next turn."""
        turns, guard = self._turns(conversation, True)
        return self._encode(turns.render(turns.messages, True), guard)[1]

    def transcript(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tokens, the bytes that each stands for, and whether each is part of a turn of the assistant."""
        turns, guard = self._turns(conversation, False)
        marked, counted = turns.render(turns.messages, False), conversation.scored
        has_tags = "endgeneration" in self.template(conversation.variables).source
        spans = (turns.generated(marked, counted) if has_tags else []) or turns.inferred(marked, counted)
        text, ids, ends = self._encode(marked, guard)
        # The tokens of one character all end where it does.
        starts = np.append(0, ends)[np.searchsorted(ends, ends)]
        scored = np.zeros(len(ids), bool)
        for span in spans:
            start, end = (at - marked.count(guard, 0, at) for at in span)
            scored |= (ends > start) & (starts < end)
        return ids, byte_sizes(text, ends), scored

    def _turns(self, conversation: Conversation, prompting: bool) -> tuple[Turns, str]:
        """Also gives the guard. Whatever the template would lose is refused."""
        guarded, guard, tag = self._guarded(conversation)
        source = self.template(conversation.variables).source
        messages = [_with_calls_for(source, each) for each in guarded.messages]
        for keys in (("tools",), ("documents",), ("tool_calls", "function_call"), REASONING_KEYS):
            holders = [guarded.variables] if len(keys) == 1 else messages
            given = [key for key in keys if any(holder.get(key) for holder in holders)]
            if given and not any(key in source for key in keys):
                raise InputError(f"the chat template has no place for {given[0]!r}: remove it, or use another template")
        turns = Turns(functools.partial(self._render, guarded, guard + tag), messages, self._any_marker, tag)
        turns.require_all_written(prompting)
        return turns, guard

    def _guarded(self, conversation: Conversation) -> tuple[Conversation, str, str]:
        """With a guard character inside each marker that is to stay text. Also gives a second unused character."""
        try:
            spelt = json.dumps([conversation.messages, conversation.variables], default=str).lower()
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"a conversation must be plain data, as JSON is: {error}") from None
        used = set(re.findall(r"\\u(e[0-9a-f]{3}|f[0-8][0-9a-f]{2})", spelt))
        unused = [chr(code) for code in itertools.islice((c for c in PRIVATE_USE if f"{c:04x}" not in used), 2)]
        if len(unused) < 2:
            raise InputError("the conversation holds every private-use character, and two must be free")
        guard, tag = unused

        def guarded(value: Any) -> Any:
            if isinstance(value, dict):
                return {guarded(key): guarded(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return list(map(guarded, value))
            if not isinstance(value, str):
                return value
            return self._any_marker.sub(lambda found: found[0][0] + guard + found[0][1:], value)

        try:
            messages = [each if each["role"] == "assistant" else guarded(each) for each in conversation.messages]
            return Conversation(messages, guarded(conversation.variables), conversation.first_scored), guard, tag
        except RecursionError:
            raise InputError("the conversation is nested too deeply") from None

    def _render(
        self, conversation: Conversation, unused: str, messages: Sequence[Message], prompting: bool, edge: str = ""
    ) -> str:
        variables = conversation.variables | {"generation_edge": edge}
        text = self.template(variables).render(messages, variables, prompting=prompting)
        for character in unused:
            text = text.replace(f"\\u{ord(character):04x}", character)  # as JSON and Python's repr may spell it
        return text

    def _encode(self, marked: str, guard: str) -> tuple[str, np.ndarray, np.ndarray]:
        """The text without its guards, its tokens, and the character at which each ends."""
        text = marked.replace(guard, "")
        guards = np.array([found.start() - at for at, found in enumerate(re.finditer(guard, marked))], np.int64)
        tokens = _spans(self._tokenizer.backend, text, special=True)
        if len(guards):
            tokens = self._with_guarded_as_text(tokens, text, guards)
        ends = np.maximum.accumulate(np.array([end for _, _, end in tokens], np.int64))
        return text, np.array([token for token, _, _ in tokens], np.int32), ends

    def _with_guarded_as_text(
        self, tokens: list[tuple[int, int, int]], text: str, guards: np.ndarray
    ) -> list[tuple[int, int, int]]:
        """Tokenises the text between the true markers again."""
        true = [
            (token, start, end)
            for token, start, end in tokens
            if token in self._markers
            and self._markers[token].content in text[start:end]
            and np.searchsorted(guards, start, "right") == np.searchsorted(guards, end, "right")
        ]
        again, at = [], 0
        for marker in [*true, (-1, len(text), len(text))]:
            lead = STAND_IN if at else ""
            plain = _spans(self._without_markers, lead + text[at : marker[1]], special=False)[bool(lead) :]
            again += [(token, start + at - len(lead), end + at - len(lead)) for token, start, end in plain] + [marker]
            at = marker[2]
        return again[:-1]

    @functools.cached_property
    def _without_markers(self) -> tokenizers.Tokenizer:
        described = json.loads(self._tokenizer.backend.to_str())
        for token in described["added_tokens"]:
            token["special"] = token["id"] in self._markers
        backend = tokenizers.Tokenizer.from_str(json.dumps(described))
        backend.add_tokens([tokenizers.AddedToken(STAND_IN, normalized=False)])
        return backend


def _with_calls_for(source: str, message: Message) -> Message:
    if SPELT_CALLS in message and "tool_calls" not in source:
        return {"role": message["role"], "content": message[SPELT_CALLS]}
    return message


def _spans(backend: tokenizers.Tokenizer, text: str, *, special: bool) -> list[tuple[int, int, int]]:
    encoding = encoding_of(backend, text, special, "conversation")
    return [(token, *span) for token, span in zip(encoding.ids, encoding.offsets, strict=True)]


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")
