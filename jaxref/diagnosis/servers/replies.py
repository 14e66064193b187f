"""What a server's reply says, in one form. docs/reference/servers.md lists the shapes that are read."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxref.errors import InputError, JaxrefError

Name = int | str | bytes  # a token's id, its text as the server wrote it, or its exact bytes


class Entry(NamedTuple):
    """A token, and the log-probabilities of what could have stood in its place. A value of None was not given."""

    name: Name | None  # None if the reply does not say
    own: float | None = None
    listed: Sequence[tuple[Name, float | None]] = ()
    drafted: bool = False


@dataclass(frozen=True, kw_only=True)
class Reply:
    """What the server said, which need not include the prompt."""

    generated: Sequence[Entry] = ()
    tokens: list[int] | None = None  # that were generated
    text: str | None = None
    count: int | None = None  # of the tokens that it says it generated
    stopped: bool = False  # before the count that was asked for
    echoed: Sequence[Entry] = ()  # of the prompt's tokens
    echoed_by_id: Sequence[Entry] = ()  # vLLM gives them twice
    prompt_ids: list[int] | None = None
    prompt_text: str | None = None  # that its chat template wrote
    prompt_length: int | None = None
    cached: int | None = None  # tokens of the prompt that it did not compute again
    kind: str | None = None  # of server, where the reply gives that away


def read_reply(body: Any) -> Reply:
    try:
        if "choices" in body:
            return _of_openai(body)
        if "meta_info" in body:
            return _of_sglang(body)
        if "completion_probabilities" in body or "tokens_predicted" in body:
            return _of_llama_server(body)
        if "done" in body:
            return _of_ollama(body)
    except JaxrefError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise InputError("the reply's tokens or log-probabilities are not in a form that is known") from None
    raise InputError("the reply is no completion: it has no choices, completion_probabilities, meta_info or done")


def _of_llama_server(body: Any) -> Reply:
    tokens, count = _ids(body.get("tokens")), _count(body.get("tokens_predicted"))
    return Reply(
        generated=_entries(body.get("completion_probabilities") or [], None if tokens else count),
        tokens=tokens,
        text=_text(body.get("content")),
        count=count,
        stopped=body.get("stop_type") in ("eos", "word"),
        prompt_length=_count(body.get("tokens_evaluated")),
        cached=_count((body.get("timings") or {}).get("cache_n")),
        kind="llamacpp",
    )


def _of_ollama(body: Any) -> Reply:
    entries, count = _entries(body.get("logprobs") or []), _count(body.get("eval_count"))
    length, stopped = _count(body.get("prompt_eval_count")), body.get("done_reason") == "stop"
    # It counts the end token, and gives it no entry. `context` is the prompt and the answer, tokenised again.
    count, context = count and count - stopped, _ids(body.get("context")) or []
    return Reply(
        generated=entries,
        text=_text(body["message"].get("content") if "message" in body else body.get("response")),
        count=count,
        stopped=stopped,
        prompt_ids=context[:length] if length and count and len(context) == length + count else None,
        prompt_length=length,
        kind="ollama",
    )


def _of_openai(body: Any) -> Reply:
    if len(body["choices"]) != 1:
        raise InputError(f"the reply has {len(body['choices'])} choices: ask for one, of one prompt")
    choice, usage, verbose = body["choices"][0], body.get("usage") or {}, body.get("__verbose") or {}
    tokens = _ids(choice.get("token_ids") or choice.get("response_token_ids") or verbose.get("tokens"))
    prompt_ids = choice.get("prompt_token_ids") or body.get("prompt_token_ids")
    # TensorRT-LLM may give a list for each prompt.
    prompt_ids = _ids(prompt_ids[0] if prompt_ids and isinstance(prompt_ids[0], list) else prompt_ids)
    by_id = choice.get("prompt_logprobs") or body.get("prompt_logprobs") or ()
    reply = Reply(
        tokens=tokens,
        text=_text(choice["message"].get("content") if "message" in choice else choice.get("text")),
        count=len(tokens) if tokens else _count(usage.get("completion_tokens")),
        stopped=choice.get("finish_reason") in ("stop", "tool_calls"),
        echoed_by_id=[
            Entry(None, listed=[(_id(int(token)), _value(each["logprob"])) for token, each in (row or {}).items()])
            for row in by_id
        ],
        prompt_ids=prompt_ids,
        prompt_text=_text(verbose.get("prompt")) if "message" in choice else None,
        prompt_length=len(prompt_ids) if prompt_ids else _count(usage.get("prompt_tokens")),
        cached=_count((usage.get("prompt_tokens_details") or {}).get("cached_tokens")),
        kind=_kind_of(body),
    )
    given = choice.get("logprobs") or {}
    if given.get("content"):
        entries = _entries(given["content"], None if tokens else reply.count)
        return replace(reply, generated=entries, kind="mlx-lm" if entries and entries[0].name is None else reply.kind)
    names, own = given.get("tokens") or [], given.get("token_logprobs") or []
    entries = [
        Entry(_named(name), _value(value), [(_named(each), _value(x)) for each, x in (top or {}).items()])
        for name, value, top in zip(names, own, given.get("top_logprobs") or [None] * len(names), strict=True)
    ]
    # Nothing predicts a prompt's first token. A server may also have failed to give its first generated token's value.
    echoes = own and own[0] is None and len(entries) != reply.count
    length = (reply.prompt_length or len(entries) - len(tokens or ())) if echoes else 0
    return replace(reply, echoed=entries[:length], generated=entries[length:])


def _kind_of(body: Any) -> str | None:
    if "timings" in body:
        return "llamacpp"
    if body.get("system_fingerprint") == "fp_ollama":
        return "ollama"
    # Others that can serve a GGUF file add keys of their own to a choice.
    plain = body["choices"][0].keys() - {"text", "message"} == {"index", "logprobs", "finish_reason"}
    return "llama-cpp-python" if plain and str(body.get("model")).endswith(".gguf") else None


def _of_sglang(body: Any) -> Reply:
    info = body["meta_info"]

    def entries(side: str) -> list[Entry]:
        own = info.get(f"{side}_token_logprobs") or []
        return [
            Entry(_id(each[1]), _value(each[0]), [(_id(entry[1]), _value(entry[0])) for entry in top or ()])
            for each, top in zip(own, info.get(f"{side}_top_logprobs") or [None] * len(own), strict=True)
        ]

    length, echoed = _count(info.get("prompt_tokens")), entries("input")
    if length and 1 < len(echoed) < length:  # as from a logprob_start_len above 0
        raise InputError(f"the reply has {len(echoed)} of its prompt's {length} tokens: ask with logprob_start_len 0")
    generated, count = entries("output"), _count(info.get("completion_tokens"))
    tokens = _ids(body.get("output_ids")) or []
    return Reply(
        generated=generated,
        tokens=tokens if len(tokens) == count else None,
        text=_text(body.get("text")),
        count=count,
        echoed=echoed * (len(echoed) == length),
        prompt_length=length,
        cached=_count(info.get("cached_tokens")),
    )


def _entries(given: Any, count: int | None = None) -> list[Entry]:
    """From an object for each token, as in a chat. `count` is of the tokens, where nothing else can place them."""
    entries = [_entry(each) for each in given]
    if count in (None, len(entries)) or not all(map(_is_llama_servers, given)):
        return entries
    # llama-server lists no token that ends in the middle of a character. Its bytes go with the next entry.
    return entries[: next((at for at, each in enumerate(given) if not bytes(each["bytes"]).isascii()), len(entries))]


def _entry(given: Any) -> Entry:
    def name_of(each: Any) -> Name:
        if "id" in each:
            return _id(each["id"])
        name, exact = _named(each["token"]), bytes(list(each.get("bytes") or ()))
        # Most servers only encode the text again, in which a part of a character is lost already.
        return exact if exact and isinstance(name, str) and exact != name.encode(errors="replace") else name

    def value_of(each: Any) -> float | None:
        if (value := _value(each["prob" if "prob" in each else "logprob"])) is None:
            return math.nan if "id" in each else None  # llama-server writes NaN as null, and others -inf
        return value if "prob" not in each else math.log(value) if value else None

    listed = [(name_of(each), value_of(each)) for each in given.get("top_logprobs") or given.get("top_probs") or ()]
    if listed and "id" in given and "bytes" not in given:  # mlx-lm repeats any one of its list, whichever was chosen
        return Entry(None, None, listed)
    own = value_of(given) if given.get("prob", given.get("logprob")) is not None else None
    # For a token of a draft model's, llama-server gives no list, and a log-probability of 0 that it never computed.
    drafted = own == 0 and not listed and _is_llama_servers(given)
    return Entry(name_of(given), None if drafted else own, listed, drafted)


def _is_llama_servers(entry: Any) -> bool:
    return "id" in entry and "bytes" in entry


def _named(text: str) -> Name:
    if found := re.fullmatch(r"token_id:([0-9]{1,9})", text):
        return int(found[1])
    if re.fullmatch(r"bytes: ?(\\x[0-9a-f]{2})+", text):  # OpenAI's own spelling
        return (b" " * (" " in text)) + bytes.fromhex(text.removeprefix("bytes:").replace("\\x", ""))
    return text


def _value(value: Any) -> float | None:
    return None if value is None else float(value)


def _text(value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError
    return value


def _id(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 31:
        raise ValueError
    return value


def _count(value: Any) -> int | None:
    return None if value is None else _id(value)


def _ids(values: Any) -> list[int] | None:
    return [_id(value) for value in values] if values else None
