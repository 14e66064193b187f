"""From what a reply says, to a sequence of tokens with log-probabilities by id."""

import codecs
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from jaxref.corpus.encoder import Encoder
from jaxref.diagnosis.servers.prompts import Prompt, prompt_of
from jaxref.diagnosis.servers.replies import Entry, Reply
from jaxref.diagnosis.servers.segmenting import DOUBTFUL, Likeliest, from_greedy_text, from_lists, settled
from jaxref.diagnosis.servers.spelling import Spelling
from jaxref.errors import InputError

# Below this a float32 probability is losing its digits. Servers also write -9999 or the lowest float for -inf.
LEAST = -80.0
MOST_UNLISTED = 1 << 17
# By this share of one, or of its size, two copies of a log-probability may differ: either may have been in bfloat16.
COPIES_DIFFER = 2.0**-7

Top = dict[int, float]  # log-probabilities by id


class Step(NamedTuple):
    """A token, or None if it cannot be told, and the log-probabilities of what could have stood in its place."""

    token: int | None
    top: Top
    untold: int = 0  # entries of the list whose token cannot be told
    contradiction: str | None = None  # between two things that the reply says of this position
    drafted: bool = False


@dataclass(frozen=True)
class Observed:
    """A sequence, and at some of its positions, the next token with the log-probabilities beside it."""

    prompt: Prompt
    tokens: list[int]
    steps: dict[int, Step] = field(repr=False)
    asked: Sequence[int] = ()  # the positions at which there should be some
    greedy: bool = False  # whether the tokens after the prompt were asked for as the likeliest
    excused: frozenset[int] = field(default=frozenset(), repr=False)  # tokens that a sound list may lack

    @property
    def rows(self) -> dict[int, Top]:
        return {position: step.top for position, step in self.steps.items() if step.top}


class Observer:
    def __init__(self, encoder: Encoder, likeliest: Likeliest) -> None:
        self._encoder, self._spelling, self._likeliest = encoder, Spelling(encoder), likeliest

    def with_echoed_ids(self, reply: Reply) -> Reply:
        """A prompt that is echoed gives its own ids, if each can be told."""
        if reply.prompt_ids or not reply.echoed:
            return reply
        *echoed, last = reply.echoed
        short = len(echoed) + len(reply.generated) + 2 == (reply.prompt_length or 0) + (reply.count or 0)
        if short and reply.kind == "llama-cpp-python" and (bos := self._encoder.bos) is not None:  # which it leaves out
            reply = replace(reply, echoed=[Entry(bos), *echoed], generated=[last, *reply.generated])
        tokens = self._named([*reply.echoed, *reply.generated], reply.text)[: len(reply.echoed)]
        return reply if None in tokens else replace(reply, prompt_ids=[each for each in tokens if each is not None])

    def observed(
        self, reply: Reply, expected: list[int], count: int = 0, *, greedy: bool = False
    ) -> tuple[Observed, Observed]:
        """At the positions of the prompt, and at those that gave the generated tokens, of which `count` were asked."""
        prompt = prompt_of(reply := self.with_echoed_ids(reply), expected, self._encoder)
        if {len(each) for each in (reply.echoed, reply.echoed_by_id) if each} - {prompt.length}:
            raise InputError(f"the reply's log-probabilities are not those of its prompt's {prompt.length} tokens")
        by_text = any(isinstance(name, str) for each in (*reply.echoed, *reply.generated) for name, _ in each.listed)
        excused = self._spelling.special | (self._spelling.ambiguous if by_text else frozenset())

        tokens, echoed = list(prompt.ran), dict[int, Step]()
        for copy in (reply.echoed, reply.echoed_by_id):
            for at, entry in enumerate(copy[1 : len(tokens)]):
                step = self._step(entry, tokens[at + 1], tokens[max(at - DOUBTFUL, 0) : at + 1])
                echoed[at] = _merged(echoed[at], step) if at in echoed else step
        steps, last = dict[int, Step](), len(tokens) - 1
        for entry, token in self._generated(reply, prompt.ran, greedy):
            steps[len(tokens) - 1] = self._step(entry, token, tokens[-DOUBTFUL:])
            if token is None:
                break
            tokens.append(token)
        said = max(reply.count or 0, len(reply.generated))
        # An end token is counted, and is in no text. Nor are more counted than a reply could hold, whatever it says.
        count = max(said - (len(steps) < said), len(steps)) if reply.stopped else max(count, said)
        asked = range(last, last + min(count, len(steps) + MOST_UNLISTED))
        prefill = Observed(prompt, prompt.ran, echoed, range(len(echoed)), excused=excused)
        return prefill, Observed(prompt, tokens, steps, asked, greedy, excused)

    def _generated(self, reply: Reply, prompt: list[int], greedy: bool) -> Iterable[tuple[Entry, int | None]]:
        entries, text, spelling = reply.generated, reply.text, self._spelling
        if reply.tokens:
            return zip(self._aligned(entries, reply.tokens), reply.tokens, strict=True)
        if not entries:
            if not (greedy and text and reply.count):
                return []
            tokens = from_greedy_text(text, reply.count - reply.stopped, prompt, spelling, self._likeliest)
            return [(Entry(token), token) for token in tokens]
        if entries[0].name is None:
            choices = [[name for name, _ in each.listed if isinstance(name, int)] for each in entries]
            if greedy:  # which settles whether the text has lost a space at its start
                best = max(value or 0 for _, value in entries[0].listed)
                choices[0] = [name for name, value in entries[0].listed if value == best and isinstance(name, int)]
            return zip(entries, from_lists(choices, text or "", reply.stopped, spelling), strict=True)
        # With an echo, the text may begin with the prompt's or not.
        readings = [self._named([*before, *entries], text)[len(before) :] for before in ([], reply.echoed)]
        return zip(entries, min(readings, key=lambda each: each.count(None)), strict=True)

    def _named(self, entries: Sequence[Entry], text: str | None) -> list[int | None]:
        return settled([self._tokens_of(each) for each in entries], text, self._spelling)

    def _tokens_of(self, entry: Entry) -> list[int]:
        return [] if entry.name is None else self._spelling.tokens_named(entry.name)

    def _aligned(self, entries: Sequence[Entry], tokens: list[int]) -> Sequence[Entry]:
        """One for each of the tokens. An entry that could belong to either of two equal tokens is left out."""
        if len(entries) == len(tokens):
            return entries

        def places(order: Callable[[Any], Iterable[Any]]) -> list[int]:
            left = iter(order(range(len(tokens))))
            found = [next((at for at in left if tokens[at] in self._tokens_of(each)), None) for each in order(entries)]
            if None in found:
                raise InputError("the reply's log-probabilities are not those of its tokens")
            return list(order(found))

        both = zip(entries, places(iter), places(reversed), strict=True)
        placed = {early: entry for entry, early, late in both if early == late}
        return [placed.get(at, Entry(token)) for at, token in enumerate(tokens)]

    def _step(self, entry: Entry, token: int | None, before: list[int]) -> Step:
        listed, untold, mentioned = Top(), 0, False
        for name, value in entry.listed:
            tokens = self._spelling.tokens_named(name)
            mentioned |= name == entry.name or token in tokens
            if token is not None and name == entry.name and isinstance(name, str) and value == entry.own:
                tokens = [token]
            elif isinstance(name, str) and self._may_complete(before, name, tokens):
                tokens = []
            if len(tokens) == 1 and value is not None:
                listed[tokens[0]] = value
            else:
                untold += 1
        contradiction = None
        if token is not None and (own := entry.own) is not None:
            least = min((value for value in listed.values() if value >= LEAST), default=0.0)
            said = f"token {token} has a log-probability of {own:.4g}"
            if token in listed and differ(own, listed[token]):
                contradiction = f"{said}, but of {listed[token]:.4g} in the list of the likeliest"
            elif not mentioned and least < own <= 0 and differ(own, least):
                contradiction = f"{said}, but is not in the list of the likeliest, which goes down to {least:.4g}"
            listed.setdefault(token, own)
        if token is not None and isinstance(entry.name, int) and entry.name != token:
            contradiction = f"the token is {token}, but its log-probability is given for {entry.name}"
        top = {each: value for each, value in listed.items() if not value < LEAST}
        return Step(token, top, untold, contradiction, entry.drafted)

    def _may_complete(self, before: list[int], name: str, tokens: list[int]) -> bool:
        """vLLM names the last piece of a character by the whole character, which may be a token too."""
        if name.isascii() or self._spelling.bytes_of(tokens) != name.encode(errors="replace"):
            return False
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(self._spelling.bytes_of(before))
        return bool(decoder.getstate()[0])


def _merged(step: Step, other: Step) -> Step:
    """vLLM gives a prompt's positions twice, and the `other` is by id."""
    both = sorted(token for token in step.top.keys() & other.top.keys() if differ(step.top[token], other.top[token]))
    said = f"token {both[0]} has one log-probability in logprobs, and another in prompt_logprobs" if both else None
    return step._replace(top=step.top | other.top, contradiction=step.contradiction or said)


def differ(one: float, other: float) -> bool:
    one, other = max(one, LEAST), max(other, LEAST)
    return not math.isclose(one, other, rel_tol=COPIES_DIFFER, abs_tol=COPIES_DIFFER)
