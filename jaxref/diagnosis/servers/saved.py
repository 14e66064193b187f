"""A reply that was saved as JSON, alone or with its request."""

import codecs
import os
from dataclasses import replace
from typing import Any

from jaxref.corpus.encoder import Encoder
from jaxref.diagnosis.servers.connection import LARGEST_REPLY, parsed
from jaxref.diagnosis.servers.exercises import Answers
from jaxref.diagnosis.servers.observed import Observer
from jaxref.diagnosis.servers.prompts import ids_of_chat, ids_of_text
from jaxref.diagnosis.servers.replies import Reply, read_reply
from jaxref.diagnosis.servers.sampling import Sampling
from jaxref.errors import InputError


def is_reply(path: str) -> bool:
    """A safetensors file may begin with a brace too, but its length has bytes of zero."""
    if not os.path.isfile(path := os.path.expanduser(path)):
        return False
    with open(path, "rb") as file:
        head = file.read(64)
    if head.startswith(codecs.BOM_UTF16_LE):
        return head.decode("utf-16", "replace").lstrip().startswith("{")
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    return text.startswith((b"{", b"[", b"data:")) and b"\0" not in head and not path.endswith(".bin")


def read_saved(path: str, encoder: Encoder, observer: Observer, text: list[int] | None) -> tuple[Answers, bool]:
    """`text` is the prompt's ids by the user's word. Also says whether they were rendered from the saved messages."""
    with open(os.path.expanduser(path), "rb") as file:
        content = parsed(file.read(LARGEST_REPLY + 1), path)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold one reply, as a JSON object")
    body = next((each for key in ("reply", "response") if isinstance(each := content.get(key), dict)), content)
    reply, request = observer.with_echoed_ids(read_reply(body)), content.get("request")
    request = _as_chat(request, reply) if isinstance(request, dict) else {}
    prompts = [request.get("prompt"), request.get("input_ids"), request.get("text"), body.get("prompt")]
    reply, notes = replace(reply, prompt_ids=reply.prompt_ids or next(filter(_are_ids, prompts), None)), list[str]()

    expected, rendered = text, False
    if text is None and request.get("messages"):
        try:
            expected, rendered = ids_of_chat(encoder, request), True
        except InputError as error:
            if not (reply.prompt_ids or reply.prompt_text):
                raise
            notes.append(f"The server's chat template was not checked: {error}.")
    if not reply.prompt_ids:
        words = next((each for each in [*prompts, reply.prompt_text] if isinstance(each, str) and each), None)
        if (expected := expected or (ids_of_text(encoder, words) if words else None)) is None:
            raise InputError(f"{path} does not say which tokens its prompt had: give the prompt with --text")
        notes.append("The reply does not give its prompt's ids, so they were taken to be the tokenizer's.")

    settings = body.get("generation_settings") or request.get("sampling_params") or request.get("options")
    sampling = Sampling.asked_in(request | settings if isinstance(settings, dict) else request)
    prefill, decoding = observer.observed(reply, expected or reply.prompt_ids or [], greedy=sampling.greedy)
    # A text that is not quite the request's is likelier than a server that tokenises otherwise.
    length, own = reply.prompt_length, len(reply.prompt_ids or prefill.prompt.expected)
    if length not in (None, own) and not rendered and not reply.prompt_text:
        raise InputError(f"the server ran a prompt of {length} tokens, and this one has {own}")
    exercises = {name: [each] for name, each in (("prefill", prefill), ("decoding", decoding)) if each.asked}
    if not exercises:
        raise InputError(f"{path} has no log-probabilities: ask for them with n_probs or logprobs")
    return Answers(exercises, reply.kind, tuple(notes), sampling), rendered


def _as_chat(request: dict[str, Any], reply: Reply) -> dict[str, Any]:
    """Ollama puts a prompt into its template, unless it is `raw`."""
    if reply.kind != "ollama" or request.get("raw") or not request.get("prompt"):
        return request
    turns = {"system": request.get("system"), "user": request["prompt"]}
    return request | {"messages": [{"role": role, "content": text} for role, text in turns.items() if text]}


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) is int and 0 <= each < 1 << 31 for each in value)
