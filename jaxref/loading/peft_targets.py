"""Which modules and parameters an adapter's config tells PEFT to adapt."""

import json
from collections.abc import Mapping
from typing import Any

import regex

from jaxref.errors import CheckpointError, UnsupportedError

ALL_LINEAR = "all-linear"
TIED_MODULES = ("embed_tokens", "lm_head")
MATCH_SECONDS = 1
SHORTENED_FROM = 20  # PEFT cuts so many targets down to their endings, to which the choice of layers then applies
# What PEFT adapts where a config has no target_modules, by the base's model_type.
DEFAULT_TARGETS: dict[str, Any] = {
    **{
        kind: ["q_proj", "v_proj"]
        for kind in ["llama", "llama4", "mistral", "mixtral", "gemma", "gemma2", "gemma3_text", "qwen2", "qwen3"]
    },
    "gpt2": ["c_attn"],
    "gpt_neox": ["query_key_value"],
    "phi": ["q_proj", "v_proj", "fc1", "fc2"],
    "nemotron_h": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "gemma4": r".*language_model\..*\.(q_proj|v_proj)",
}
# The types that each key may have alone, and in a list.
TYPES = {
    "target_modules": (str, str),
    "exclude_modules": (str, str),
    "layers_pattern": (str, str),
    "layers_to_transform": (int, int),
    "target_parameters": (None, str),
}


class Targets:
    def __init__(self, config: Mapping[str, Any], place: str, model_type: str) -> None:
        for key, (alone, listed) in TYPES.items():
            value = config.get(key)
            is_list = isinstance(value, list) and all(type(each) is listed for each in value)
            if not (value is None or is_list or type(value) is alone):
                raise CheckpointError(
                    f"{key} in {place} should be a list of {listed.__name__}: {json.dumps(value):.60}"
                )
        self._place = place
        self._modules: Any = config.get("target_modules")
        if self._modules is None:
            if model_type not in DEFAULT_TARGETS and not config.get("target_parameters"):
                raise UnsupportedError(
                    f"{place} has no target_modules, and PEFT has no default for {model_type}: list them"
                )
            self._modules = DEFAULT_TARGETS.get(model_type, [])
        self._config = {**config, "target_modules": self._modules}
        self._layers = _as_list(config.get("layers_to_transform"))
        self.is_pattern = isinstance(self._modules, str)
        self.all_linear = self.is_pattern and str(self._modules).lower() == ALL_LINEAR
        if self.all_linear and self._layers:
            raise UnsupportedError(f"{place} sets layers_to_transform with {ALL_LINEAR!r}: list the target_modules")

    def has_parameter(self, name: str) -> bool:
        return _ends_in_one(name, self._config.get("target_parameters") or ())

    def has_module(self, name: str, is_linear: bool = True) -> bool:
        if self._selects("exclude_modules", name):
            return False
        if self.all_linear:
            return is_linear
        is_exempt = self.is_pattern or (len(self._modules) < SHORTENED_FROM and name in self._modules)
        return self._selects("target_modules", name) and (is_exempt or self._in_layers(name))

    @property
    def ties_ends(self) -> bool:
        """Whether a head that is tied to the embedding shares the embedding's factors too."""
        if not self._config.get("ensure_weight_tying"):
            return False
        if self.is_pattern:
            return any(self._selects("target_modules", name) for name in TIED_MODULES)
        return any(_ends_in_one(each, TIED_MODULES) for each in self._modules or ())

    def fullmatch(self, key: str, pattern: str, name: str) -> regex.Match[str] | None:
        """`key` is where the pattern comes from. Python's own matcher cannot be stopped, and a pattern may not end."""
        try:
            return regex.fullmatch(pattern, name, timeout=MATCH_SECONDS)
        except (regex.error, TimeoutError, RecursionError, OverflowError) as error:
            raise CheckpointError(f"{key} in {self._place} has the pattern {pattern!r:.60}: {error}") from None

    def _selects(self, key: str, name: str) -> bool:
        value = self._config.get(key) or ()
        return bool(self.fullmatch(key, value, name)) if isinstance(value, str) else _ends_in_one(name, value)

    def _in_layers(self, name: str) -> bool:
        if not self._layers:
            return True
        starts = [rf"(?:.*?\.)??{each}" for each in _as_list(self._config.get("layers_pattern") or None)]
        matches = (
            self.fullmatch("layers_pattern", rf"{start}\.(?P<layer>\d+)\..*", name)
            for start in starts or [r".*?\.[^.]*"]
        )
        return next((int(match["layer"] or -1) for match in matches if match), None) in self._layers


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _ends_in_one(name: str, endings: Any) -> bool:
    return f".{name}".endswith(tuple(f".{ending}" for ending in endings))
