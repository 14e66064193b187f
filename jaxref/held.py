"""A `Model` that is already in memory, perhaps edited, where a command would name a checkpoint."""

import functools
from collections.abc import Mapping
from typing import Any

from jaxref.checkpoint.locate import ModelName
from jaxref.errors import InputError
from jaxref.hooks.modes import Arithmetic
from jaxref.model import Model
from jaxref.notes import model_notes
from jaxref.running.executor import Executor
from jaxref.running.residence import Residence
from jaxref.subject import Subject
from jaxref.text.tokenizer import Tokenizer, load_end_tokens, load_tokenizer


class HeldSubject(Subject):
    """It has no checkpoint, so all that it knows of text comes from the tokenizer that is named."""

    name = "a Model in memory"

    def __init__(self, model: Model, tokenizer: ModelName | None = None, bos: bool | None = None) -> None:
        self._model, self.spec, self.executor = model, model.spec, Executor(Residence.of(model))
        self._tokenizer_name, self.asked_bos, self.today = tokenizer, bos, None

    @property
    def has_own_tokenizer(self) -> bool:
        return False

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer_name is None:
            raise InputError("a Model holds no tokenizer: name the checkpoint that it came from, as tokenizer=")
        return load_tokenizer(self._tokenizer_name)

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        return frozenset() if self._tokenizer_name is None else load_end_tokens(self._tokenizer_name)

    def notes(self, arithmetic: Arithmetic) -> list[str]:
        return model_notes(self._model, arithmetic)

    def changes(self) -> dict[str, Any]:
        return {"overrides": {}, "ignored_keys": []}

    def origin(self) -> dict[str, Any]:
        return {"skill": None, "adapter": None, "devices": 1, "shard_weights": False}


def subject_of(
    model: Model | ModelName, tokenizer: ModelName | None, bos: bool | None, opening: Mapping[str, Any]
) -> Subject:
    """`opening` has the arguments of `Subject` that the user gave. They need a checkpoint."""
    if not isinstance(model, Model):
        return Subject(model, tokenizer=tokenizer, bos=bos, **opening)
    if opening:
        raise InputError(f"a Model is already loaded, so it takes no {' or '.join(opening)}: give those to jaxref.load")
    return HeldSubject(model, tokenizer, bos)
