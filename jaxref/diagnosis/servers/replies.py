"""Reads a reply of llama-server, vLLM or SGLang. docs/reference/servers.md lists their shapes."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from jaxref.diagnosis.servers.spelling import Spelling
from jaxref.errors import InputError, JaxrefError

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
class Reply:
    """What the server said, which need not include the prompt."""

    generated: Sequence[Step]
    echoed: Sequence[Step] = ()  # of the prompt's tokens
    prompt_ids: list[int] | None = None
    prompt_length: int | None = None
    cached: int | None = None  # tokens of the prompt that it did not compute again
    of_llama_cpp: bool = False
    count: int | None = None  # of the tokens that it says it generated


@dataclass(frozen=True)
class Observed:
    """A sequence, and at some of its positions, the log-probabilities of the next token."""

    tokens: list[int]
    steps: dict[int, Step] = field(repr=False)
    asked: Sequence[int] = ()  # the positions at which there should be some

    @property
    def rows(self) -> dict[int, Top]:
        return {position: step.top for position, step in self.steps.items() if step.top}


def observed(reply: Reply, prompt: list[int], count: int = 0) -> tuple[Observed, Observed]:
    """At the positions of the prompt, and at those that gave the generated tokens, of which `count` were asked for."""
    if reply.prompt_ids is not None and reply.prompt_ids != prompt:
        raise InputError("the server ran other tokens than the ids of the prompt")
    if other := {reply.prompt_length or len(prompt), len(reply.echoed) or len(prompt)} - {len(prompt)}:
        raise InputError(f"the server ran a prompt of {other.pop()} tokens, and this one has {len(prompt)}")
    tokens, steps, last = list(prompt), dict[int, Step](), len(prompt) - 1
    for step in reply.generated:
        steps[len(tokens) - 1] = step
        if step.token is None:
            break
        tokens.append(step.token)
    echoed, count = dict(enumerate(reply.echoed[1:])), max(count, reply.count or 0, len(reply.generated))
    # No more are counted than a reply could hold, whatever it says.
    asked = range(last, last + min(count, len(reply.generated) + MOST_UNLISTED))
    return Observed(prompt, echoed, range(len(echoed))), Observed(tokens, steps, asked)


def read_reply(body: Any, spelling: Spelling) -> Reply:
    try:
        if "choices" in body:
            return _of_openai(body, spelling)
        if "meta_info" in body:
            return _of_sglang(body["meta_info"])
        if "completion_probabilities" in body or "tokens_predicted" in body:
            return _of_llama_server(body, spelling)
    except JaxrefError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise InputError("the reply's tokens or log-probabilities are not in a form that is known") from None
    raise InputError("the reply is no completion: it has no choices, completion_probabilities or meta_info")


def _of_llama_server(body: Any, spelling: Spelling) -> Reply:
    entries, tokens = body.get("completion_probabilities") or [], _ids(body.get("tokens"))
    count, length = _count(body.get("tokens_predicted")), _count(body.get("tokens_evaluated"))
    cached = _count((body.get("timings") or {}).get("cache_n"))
    return Reply(_listed_steps(entries, tokens, count, spelling), (), None, length, cached, True, count)


def _of_openai(body: Any, spelling: Spelling) -> Reply:
    if len(body["choices"]) != 1:
        raise InputError(f"the reply has {len(body['choices'])} choices: ask for one, of one prompt")
    choice, usage = body["choices"][0], body.get("usage") or {}
    given, tokens = choice.get("logprobs") or {}, _ids(choice.get("token_ids"))
    prompt_ids = _ids(choice.get("prompt_token_ids") or body.get("prompt_token_ids"))
    length = len(prompt_ids) if prompt_ids else _count(usage.get("prompt_tokens"))
    cached = _count((usage.get("prompt_tokens_details") or {}).get("cached_tokens"))
    count = len(tokens) if tokens else _count(usage.get("completion_tokens"))
    reply = Reply((), (), prompt_ids, length, cached, "timings" in body, count)
    if by_id := choice.get("prompt_logprobs") or body.get("prompt_logprobs"):
        lists = [[(int(token), each["logprob"]) for token, each in (row or {}).items()] for row in by_id]
        reply = replace(reply, echoed=[_step(None, None, each) for each in lists])
    if given.get("content"):
        return replace(reply, generated=_listed_steps(given["content"], tokens, count, spelling))

    names, own, steps = given.get("tokens") or [], given.get("token_logprobs") or [], []
    for name, value, top in zip(names, own, given.get("top_logprobs") or [None] * len(names), strict=True):
        steps.append(_step(spelling.id_of(name), value, [(spelling.id_of(each), x) for each, x in (top or {}).items()]))
    # Nothing predicts a prompt's first token. A server may also have failed to give its first generated token's value.
    if own and own[0] is None and len(steps) != count:
        length = length or len(steps) - len(tokens or ())
        echoed, steps = steps[:length], steps[length:]
        if len(reply.echoed) == len(echoed):
            echoed = list(map(_merged, echoed, reply.echoed))
        reply = replace(reply, echoed=echoed)
    if tokens and len(tokens) == len(steps):
        steps = _aligned(steps, tokens)
    return replace(reply, generated=steps)


def _of_sglang(info: Any) -> Reply:
    def steps(side: str) -> list[Step]:
        own = info.get(f"{side}_token_logprobs") or []
        return [
            _step(_id(each[1]), each[0], [(_id(entry[1]), entry[0]) for entry in top or ()])
            for each, top in zip(own, info.get(f"{side}_top_logprobs") or [None] * len(own), strict=True)
        ]

    length, echoed, cached = _count(info.get("prompt_tokens")), steps("input"), _count(info.get("cached_tokens"))
    if length and 1 < len(echoed) < length:  # as from a logprob_start_len above 0
        raise InputError(f"the reply has {len(echoed)} of its prompt's {length} tokens: ask with logprob_start_len 0")
    count = _count(info.get("completion_tokens"))
    return Reply(steps("output"), echoed * (len(echoed) == length), None, length, cached, count=count)


def _listed_steps(entries: Any, tokens: list[int] | None, count: int | None, spelling: Spelling) -> list[Step]:
    """From an entry for each token. llama-server lists none for a token that ends in the middle of a character."""

    def token_of(entry: Any) -> int | None:
        return _id(entry["id"]) if "id" in entry else spelling.id_of(entry["token"])

    def value_of(entry: Any) -> float | None:
        if (value := entry["prob" if "prob" in entry else "logprob"]) is None:
            return math.nan if "id" in entry else None  # llama-server writes NaN as null, and others -inf
        return value if "prob" not in entry else math.log(value) if value else None

    def step_of(entry: Any) -> Step:
        top = [(token_of(each), value_of(each)) for each in entry.get("top_logprobs") or entry.get("top_probs") or ()]
        own = value_of(entry) if entry.get("prob", entry.get("logprob")) is not None else None
        # For a token of a draft model's, llama-server gives no list, and a log-probability of 0 that it never computed.
        return Step(token_of(entry), {}, drafted=True) if own == 0 and not top else _step(token_of(entry), own, top)

    steps = [step_of(entry) for entry in entries]
    if tokens:
        return _aligned(steps, tokens)
    if count in (None, len(steps)):
        return steps
    # A missing token's bytes go with the next entry, so none is missing before the first entry that is not ASCII.
    return steps[: next((at for at, entry in enumerate(entries) if not bytes(entry["bytes"]).isascii()), len(steps))]


def _aligned(steps: list[Step], tokens: list[int]) -> list[Step]:
    """A step for each of the tokens. An entry that could belong to either of two equal tokens is left out."""
    if len(steps) == len(tokens):
        return [step._replace(token=token) for token, step in zip(tokens, steps, strict=True)]

    def places(order: Callable[[Any], Iterable[Any]]) -> list[int]:
        left = iter(order(range(len(tokens))))
        found = [next((at for at in left if tokens[at] == step.token), None) for step in order(steps)]
        if None in found:
            raise InputError("the reply's log-probabilities are not those of its tokens")
        return list(order(found))

    placed = {
        early: step for step, early, late in zip(steps, places(iter), places(reversed), strict=True) if early == late
    }
    return [placed.get(at, Step(token, {})) for at, token in enumerate(tokens)]


def _step(token: int | None, own: Any, entries: Sequence[tuple[int | None, Any]]) -> Step:
    """From the token's `own` log-probability, and the entries of the list. A value of None was not given."""
    listed = {each: float(value) for each, value in entries if each is not None and value is not None}
    untold, contradiction = sum(each is None or value is None for each, value in entries), None
    if token is not None and own is not None:
        own, least = float(own), min((value for value in listed.values() if value >= LEAST), default=0.0)
        said = f"token {token} has a log-probability of {own:.4g}"
        if token in listed and differ(own, listed[token]):
            contradiction = f"{said}, but of {listed[token]:.4g} in the list of the likeliest"
        elif all(each != token for each, _ in entries) and least < own <= 0 and differ(own, least):
            contradiction = f"{said}, but is not in the list of the likeliest, which goes down to {least:.4g}"
        listed.setdefault(token, own)
    return Step(token, {each: value for each, value in listed.items() if not value < LEAST}, untold, contradiction)


def _merged(step: Step, other: Step) -> Step:
    """vLLM gives a prompt's positions twice, and the `other` is by id."""
    both = sorted(token for token in step.top.keys() & other.top.keys() if differ(step.top[token], other.top[token]))
    said = f"token {both[0]} has one log-probability in logprobs, and another in prompt_logprobs" if both else None
    return step._replace(top=step.top | other.top, contradiction=step.contradiction or said)


def differ(one: float, other: float) -> bool:
    one, other = max(one, LEAST), max(other, LEAST)
    return not math.isclose(one, other, rel_tol=COPIES_DIFFER, abs_tol=COPIES_DIFFER)


def _id(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 31:
        raise ValueError
    return value


def _count(value: Any) -> int | None:
    return None if value is None else _id(value)


def _ids(values: Any) -> list[int] | None:
    return [_id(value) for value in values] if values else None
