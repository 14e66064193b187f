"""transformers' settings for `generate`, from a request and the model's files. Each is applied, harmless or refused."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxref.checkpoint.files import read_json
from jaxref.checkpoint.folders import Folder
from jaxref.errors import InputError, UnsupportedError
from jaxref.generation.choosing import Chooser

GENERATION_FILE = "generation_config.json"
DEFAULT_TOP_K = 50  # transformers' own, when it samples
QUANTISED_CACHE = "cache_implementation", "quantized"

# With the types of their values. A list holds token ids.
APPLIED: dict[str, Any] = {
    "do_sample": bool, "temperature": int | float, "top_k": int, "top_p": int | float, "max_new_tokens": int,
    "repetition_penalty": int | float, "suppress_tokens": list, "begin_suppress_tokens": list,
    "eos_token_id": int | list,
}  # fmt: skip
POSITIVE = ("repetition_penalty", "max_new_tokens")
# The other keys that change what transformers generates, with the values at which they do not. It reads no others.
UNAPPLIED: dict[str, Any] = {
    "bad_words_ids": [], "constraints": None, "dola_layers": None, "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1, "exponential_decay_length_penalty": None, "force_words_ids": None,
    "forced_bos_token_id": None, "forced_eos_token_id": None, "guidance_scale": 1, "max_time": None, "min_length": 0,
    "min_new_tokens": 0, "no_repeat_ngram_size": 0, "num_beams": 1, "num_return_sequences": 1, "penalty_alpha": 0,
    "sequence_bias": [], "stop_strings": None, "token_healing": False, "watermarking_config": None,
}  # fmt: skip
UNAPPLIED_IN_SAMPLING: dict[str, Any] = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_p": 0,
    "top_h": None,
    "typical_p": 1,
}


def stored_settings(folders: Iterable[Folder]) -> dict[str, Any]:
    """The keys that matter, from the first folder and those laid over it. Without the file, a config stands for it."""
    settings: dict[str, Any] = {}
    for folder in folders:
        if file := folder.find(GENERATION_FILE) or folder.find("config.json"):
            settings |= read_json(file)
    read = {*APPLIED, *UNAPPLIED, *UNAPPLIED_IN_SAMPLING}
    # Of all the kinds of cache, only this one changes a result.
    return {key: value for key, value in settings.items() if key in read or (key, value) == QUANTISED_CACHE}


@dataclass(frozen=True)
class GenerationSettings:
    """None is unset."""

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = DEFAULT_TOP_K
    top_p: float = 1.0
    max_new_tokens: int | None = None
    repetition_penalty: float = 1.0
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    eos_token_id: int | Sequence[int] | None = None

    @classmethod
    def of(cls, stored: Mapping[str, Any], asked: Mapping[str, Any]) -> "GenerationSettings":
        """What is `asked` wins, and there None turns a setting off."""
        given = {key: value for key, value in {**stored, **asked}.items() if value is not None}
        for key, value in given.items():
            named = f"{key}={value!r}" + ("" if key in asked else f", which the model's {GENERATION_FILE} has")
            if key in APPLIED:
                fits = isinstance(value, APPLIED[key]) and (key not in POSITIVE or value > 0)
                if not fits or (isinstance(value, list) and any(type(each) is not int for each in value)):
                    raise InputError(f"this generation setting cannot have that value: {named}")
            elif key in UNAPPLIED_IN_SAMPLING and not given.get("do_sample"):
                continue
            elif (UNAPPLIED | UNAPPLIED_IN_SAMPLING).get(key) != value:
                raise UnsupportedError(
                    f"the jaxref model does not handle the generation setting {named}. "
                    f"To generate without it, pass --gen_kwargs '{{\"{key}\": null}}'"
                )
        no_top_k: dict[str, Any] = {"top_k": 0} if "top_k" in asked else {}
        return cls(**no_top_k | {key: value for key, value in given.items() if key in APPLIED})

    def chooser(self, ends: Collection[Any], vocab: int) -> Chooser:
        chooser = Chooser.of(ends=ends)
        if self.do_sample:
            chooser = Chooser.of(self.temperature, self.top_k or None, self.top_p, ends)
        if self.repetition_penalty != 1:
            chooser = chooser.replace(repetition_penalty=float(self.repetition_penalty))
        if banned := [*self.suppress_tokens, *self.begin_suppress_tokens]:
            masks = [np.isin(np.arange(vocab), tokens) for tokens in (banned, self.suppress_tokens)]
            chooser = chooser.replace(suppressed=np.array(masks))
        return chooser
