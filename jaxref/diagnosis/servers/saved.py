"""A reply that was saved as JSON, alone or with its request."""

import codecs
import os
from collections.abc import Callable
from typing import Any

from jaxref.diagnosis.servers.connection import LARGEST_REPLY, parsed
from jaxref.diagnosis.servers.exercises import Evidence
from jaxref.diagnosis.servers.replies import Reply, observed, read_reply
from jaxref.diagnosis.servers.sampling import Sampling
from jaxref.diagnosis.servers.spelling import Spelling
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


def read_saved(path: str, spelling: Spelling, text: list[int] | None, encode: Callable[[str], list[int]]) -> Evidence:
    """`text` is the prompt's ids by the user's word. It serves where the file has no ids."""
    with open(os.path.expanduser(path), "rb") as file:
        content = parsed(file.read(LARGEST_REPLY + 1), path)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold one reply, as a JSON object")
    body, request = content.get("reply") or content.get("response") or content, content.get("request")
    reply, request = read_reply(body, spelling), request if isinstance(request, dict) else {}
    prompts = [request.get("prompt"), request.get("input_ids"), request.get("text"), body.get("prompt")]
    prompt = own_ids = _own_ids(reply, prompts)
    notes = list[str]()
    if prompt is None:
        words = next((each for each in prompts if isinstance(each, str) and each), None)
        if (prompt := text or (encode(words) if words else None)) is None:
            raise InputError(f"{path} does not say which tokens its prompt had: give the prompt with --text")
        notes.append("The reply does not give its prompt's ids, so they were taken to be the tokenizer's.")
    prefill, decoding = observed(reply, prompt)
    exercises = {name: [each] for name, each in (("prefill", prefill), ("decoding", decoding)) if each.asked}
    if not exercises:
        raise InputError(f"{path} has no log-probabilities: ask for them with n_probs or logprobs")
    settings = body.get("generation_settings") or request.get("sampling_params") or request
    sampling = Sampling.asked_in(request | settings if isinstance(settings, dict) else request)
    greedy = decoding if sampling.greedy else None
    return Evidence(exercises, reply.of_llama_cpp, tuple(notes), sampling, own_ids, greedy)


def _own_ids(reply: Reply, prompts: list[Any]) -> list[int] | None:
    candidates: list[Any] = [reply.prompt_ids, *prompts, [step.token for step in reply.echoed]]
    for each in candidates:
        if isinstance(each, list) and each and all(type(token) is int and 0 <= token < 1 << 31 for token in each):
            return each
    return None
