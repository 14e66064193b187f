"""A message as a record spells it, in the form that chat templates read."""

import ast
import json
import reprlib
from typing import Any

from jaxref.errors import InputError
from jaxref.text.contents import SPELT_CALLS, Message

# ShareGPT's names for the speakers and the keys.
ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
ROLES |= {"observation": "tool", "function": "tool", "function_call": "assistant"}
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
KEYS = {"from": "role", "value": "content"}
# Trainers' names for whether a turn counts.
WEIGHTS = ("weight", "loss", "train", "training")
# These would change what is read or scored. Any other key is the template's to use, or is metadata.
REFUSED_KEYS = {"mask", "masked", "loss_mask", "step_loss_mask", "loss_scale", "loss_weight", "train_detail"}
REFUSED_KEYS |= {"training_detail", "refusal", "image", "images", "audio", "video", "function_calls", "functions"}
PART_KEYS = {"type", "text", "cache_control", "annotations", "index"}


def message_of(turn: Any, number: int) -> Message:
    """Its `weight` is 0 if it is not to be scored, and otherwise absent."""
    turn, name = parsed(turn), f"message {number}"
    if not isinstance(turn, dict):
        raise InputError(f"{name} should be an object with 'role' and 'content', not {reprlib.repr(turn)}")
    message: Message = {}
    for key, value in turn.items():
        if value is None or value != value:
            continue
        if (known := KEYS.get(str(key).lower(), str(key).lower())) in REFUSED_KEYS and value not in ("", []):
            raise InputError(f"{name} has {key!r}, which would change what is scored, and is not read")
        if message.setdefault(known if known in ("role", "content", *WEIGHTS) else str(key), value) != value:
            raise InputError(f"{name} has {key!r}, and another {known} beside it")
    speaker = str(message.get("role")).strip().lower()
    if (role := ROLES.get(speaker, speaker)) not in KNOWN_ROLES:
        raise InputError(f"{name} has the role {message.get('role')!r}, not one of {', '.join(KNOWN_ROLES)}")
    if call := message.get("function_call"):
        message["tool_calls"] = message.get("tool_calls") or [{"type": "function", "function": call}]
    if speaker == "function_call" and (calls := _calls(message.get("content"))):
        message |= {"content": "", "tool_calls": calls, SPELT_CALLS: message["content"]}
    content = _content(message.get("content", "" if message.get("tool_calls") else None), name)
    weights = {key: message.pop(key) for key in WEIGHTS if key in message}
    for key, weight in weights.items():
        if weight not in ((0, 1) if role == "assistant" else (0,)):
            raise InputError(f"{name} has the {key!r} {weight!r}: it can be 0, or for the assistant 1")
    return message | {"role": role, "content": content} | ({"weight": 0} if 0 in weights.values() else {})


def _calls(spelt: Any) -> list[dict[str, Any]]:
    listed = found if isinstance(found := parsed(spelt), list) else [found]
    named = isinstance(spelt, str) and all(isinstance(call, dict) and "name" in call for call in listed)
    return [{"type": "function", "function": call} for call in listed] if named else []


def _content(content: Any, name: str) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content
    parts = [
        {key: value for key, value in part.items() if value is not None} if isinstance(part, dict) else {"text": part}
        for part in (content if isinstance(content, list) else [content])
    ]
    for part in parts:
        is_text = part.get("type", "text") in ("text", "input_text", "output_text") and part.keys() <= PART_KEYS
        if not is_text or not isinstance(part.get("text"), str):
            raise InputError(f"the content of {name} should be text, not {reprlib.repr(content)}")
    return [{"type": "text", "text": part["text"]} for part in parts] or ""


def parsed(value: Any) -> Any:
    """What a text spells in JSON or as Python prints it, or else the value itself."""
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
        try:
            return parse(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value
