"""A user's changes to a config or to GGUF metadata, for files that cannot be edited, such as those on the hub."""

import difflib
import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxref.architectures.settings import Reading
from jaxref.errors import InputError, JaxrefError
from jaxref.spec import Spec

DEEPEST_KEY = 8
# The tokenizer and the source of tensors read these, and no family does.
READ_ELSEWHERE = re.compile(
    r"(text_config\.)?((bos|eos)_token_id|expert_dtype|quantization(_config)?(\..+)?)|tokenizer\.ggml\..+"
)
OTHER_SPELLING = {"rope_scaling": "rope_parameters", "rope_parameters": "rope_scaling"}
REMOVED = object()

Describe = Callable[[Mapping[str, Any], str, Reading], Spec]  # from settings and their origin


@dataclass(frozen=True)
class Overrides:
    values: dict[str, Any] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    reading: type[Reading] = Reading

    @classmethod
    def of(cls, values: Mapping[str, Any] | None, ignored: Iterable[str]) -> "Overrides":
        if not isinstance(values, Mapping | None) or not isinstance(ignored, Iterable):
            raise InputError("overrides should map keys to values, and ignore_keys should be a list of keys")
        values, keys = values or {}, [ignored] if isinstance(ignored, str) else list(ignored)
        for key in (*values, *keys):
            if not isinstance(key, str) or not key or key.count(".") >= DEEPEST_KEY:
                raise InputError(f"a key is a name such as 'text_config.rms_norm_eps', not {reprlib.repr(key)}")
        if both := [key for key in keys if key in values]:
            raise InputError(f"{both[0]!r} is both set and ignored")
        return cls({key: _as_json(key, value) for key, value in values.items()}, tuple(dict.fromkeys(keys)))

    def applied(self, stored: dict[str, Any], origin: str, *, nested: bool) -> dict[str, Any]:
        """A changed copy. A config is `nested`; in GGUF a dot is part of the key."""
        settings = stored
        for key in self.ignored:
            path = _path(stored, key, nested)
            if _found(stored, path) is REMOVED:
                raise InputError(f"{origin} has no key {key!r} to ignore{_suggestion(key, _keys(stored))}")
            if _found(settings, path) is not REMOVED:  # its whole section may have been ignored already
                settings = _changed(settings, path, REMOVED)
        for key, value in self.values.items():
            if isinstance(value, dict) and not nested:
                raise InputError(f"{key!r} cannot be set to an object, since GGUF has none")
            settings = _changed(settings, _path(settings, key, nested), value)
        return settings

    def described(self, stored: dict[str, Any], origin: str, describe: Describe, *, nested: bool) -> Spec:
        """The spec of the changed settings, with a note on each change."""
        settings, reading = self.applied(stored, origin, nested=nested), self.reading()
        spec = describe(settings, origin, reading)
        notes = [f"{key} is ignored, as was asked" for key in self.ignored]
        for key, value in self.values.items():
            path = _path(settings, key, nested)
            name, before = ".".join(path), _found(stored, path)
            if name in reading.hidden_by:
                raise InputError(f"setting {key!r} would do nothing: set {reading.hidden_by[name]}, which prevails")
            without = replace(self, values={other: v for other, v in self.values.items() if other != key})
            try:
                idle = describe(without.applied(stored, origin, nested=nested), origin, self.reading()) == spec
            except JaxrefError:
                idle = False
            idle = idle and not READ_ELSEWHERE.fullmatch(name)
            if idle and name not in reading.used:
                suggestion = _suggestion(key, reading.used)
                raise InputError(f"setting {key!r} would do nothing: this model does not read that key{suggestion}")
            was = "which the file does not give" if before is REMOVED else f"in place of {reprlib.repr(before)}"
            effect = "; that changes nothing in the model" if idle else ""
            notes.append(f"{key} is set to {reprlib.repr(value)}, {was}{effect}")
        return replace(spec, notes=(*notes, *spec.notes))


def _as_json(key: str, value: Any) -> Any:
    """A copy in the types that a file would give, so that results can record it."""
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=lambda array: array.tolist()))
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise InputError(f"{key!r} cannot be set to {reprlib.repr(value)}, which JSON cannot hold") from None


def _path(settings: Any, key: str, nested: bool) -> tuple[str, ...]:
    """The keys that lead to a dotted one. Either spelling of the rope section reaches the one that is in force."""
    if not nested or key in settings:
        return (key,)
    section, dot, rest = key.partition(".")
    if (other := OTHER_SPELLING.get(section)) and settings.get(other) and not settings.get(section):
        if not dot:
            raise InputError(f"this config has {other} in place of {section}: name that, or {other}.KEY")
        section = other
    if not dot:
        return (key,)
    if not isinstance(inner := settings.get(section), dict | None):
        raise InputError(f"{section} is {reprlib.repr(inner)}, which has no key {rest!r}")
    return (section, *_path(inner or {}, rest, nested))


def _found(value: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        value = value.get(key, REMOVED) if isinstance(value, dict) else REMOVED
    return value


def _changed(settings: Mapping[str, Any], path: tuple[str, ...], value: Any) -> dict[str, Any]:
    key, rest = path[0], path[1:]
    changed = {**settings, key: _changed(settings.get(key) or {}, rest, value) if rest else value}
    return {key: value for key, value in changed.items() if value is not REMOVED}


def _keys(settings: Mapping[str, Any], depth: int = DEEPEST_KEY) -> Iterator[str]:
    for key, value in settings.items():
        yield key
        if isinstance(value, dict) and depth:
            yield from (f"{key}.{inner}" for inner in _keys(value, depth - 1))


def _suggestion(key: str, known: Iterable[str]) -> str:
    others = sorted(set(known) - {key})
    close = [other for other in others if other.endswith(f".{key}")] or difflib.get_close_matches(key, others, 1, 0.8)
    return f". Did you mean {close[0]!r}?" if close else ""
