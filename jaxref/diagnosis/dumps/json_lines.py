"""Reads rollouts from JSON Lines: on each line, one sequence's ids and the log-probabilities of the last of them."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.corpus.files import InputFile, name_of
from jaxref.corpus.json_records import json_values
from jaxref.diagnosis.dumps.batches import SETTINGS, as_dumps, with_settings
from jaxref.diagnosis.dumps.dump import Dump
from jaxref.errors import InputError
from jaxref.spec import Spec

SPELLINGS = {
    "tokens": ("tokens", "input_ids"),
    "prompt": ("prompt_ids", "prompt_token_ids"),
    "completion": ("completion_ids", "response_ids", "output_ids", "token_ids"),
    "logits": ("log_probs", "logprobs"),
    "mask": ("mask", "loss_mask", "response_mask", "completion_mask"),
    "attention_mask": ("attention_mask",),
    **{name: (name,) for name in SETTINGS},
}
ROLES = {name: role for role, names in SPELLINGS.items() for name in names}
OF_A_REPLY = {"choices", "meta_info", "completion_probabilities", "content", "reply"}
LISTED = 8


def holds_rollouts(path: str) -> bool:
    """A server's reply is JSON too, and may have ids."""
    if not os.path.isfile(os.path.expanduser(path)):
        return False
    try:
        _, first = next(_records(path), (0, None))
    except InputError:
        return ".jsonl" in os.path.basename(path)
    roles = {ROLES.get(key) for key in first} if isinstance(first, dict) and not OF_A_REPLY & first.keys() else set()
    return bool(roles & {"tokens", "prompt", "completion"})


def _records(path: str) -> Iterator[tuple[int, Any]]:
    file = InputFile(path, name_of(path), None)
    if (opening := file.opening.lstrip()).startswith(("{", "[")):
        yield from json_values(file.text(set()), file.name, opening.startswith("["))


def read_rollouts(path: str, spec: Spec, settings: Mapping[str, Any]) -> list[Dump]:
    dumps, unread = list[Dump](), dict[str, None]()
    for line, record in _records(path):
        try:
            dumps += as_dumps(spec, **with_settings(_arguments(record), settings))
        except InputError as error:
            raise InputError(f"{name_of(path)}, line {line}: {error}") from None
        unread |= dict.fromkeys(key for key in record if key not in ROLES)
    note = f"These keys were not read: {', '.join(repr(key[:40]) for key in list(unread)[:LISTED])}."
    return [replace(dump, notes=(*dump.notes, note)) for dump in dumps] if unread else dumps


def _arguments(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise InputError("each line must be a JSON object")
    found = dict[str, Any]()
    for key, value in record.items():
        if key in ROLES and value is not None and found.setdefault(ROLES[key], value) is not value:
            raise InputError(f"it has more than one of {', '.join(SPELLINGS[ROLES[key]])}: keep one")
    for role in found.keys() - SETTINGS:
        if not isinstance(found[role], list) or any(isinstance(each, list | dict | str) for each in found[role]):
            raise InputError(f"{SPELLINGS[role][0]} must be a list of numbers")
    prompt, completion = found.pop("prompt", None), found.pop("completion", None)
    if ("tokens" in found) != (prompt is None) or (prompt is None) != (completion is None):
        raise InputError("give either tokens, which include the prompt, or prompt_ids and completion_ids")
    if prompt is not None:
        found["tokens"] = prompt + completion
    if (values := found.get("logits")) is not None:
        counts = [len(found["tokens"]), *[len(completion or ())] * (completion is not None)]
        if len(values) > counts[0] or (completion is not None and len(values) not in counts):
            raise InputError(f"it has {len(values)} log-probabilities for {counts[-1]} tokens")
        found["log_probs"] = np.array([-math.inf if each is None else each for each in found.pop("logits")], float)
    return found
