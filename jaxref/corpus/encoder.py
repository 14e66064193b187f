"""Turns text into a model's tokens: with which tokenizer and chat template, and whether it opens with BOS."""

import contextlib
import copy
import datetime
import functools

import numpy as np

from jaxref.boundary.tokens import as_sequence
from jaxref.checkpoint.locate import ModelName
from jaxref.corpus.files import Text
from jaxref.errors import InputError, UnsupportedError
from jaxref.loading.checkpoint import Checkpoint
from jaxref.model import Model
from jaxref.text.chat import Chat
from jaxref.text.tokenising import STRETCH, tokenise
from jaxref.text.tokenizer import Tokenizer, chat_settings, load_end_tokens, load_tokenizer

LONGEST_SEQUENCE = 1 << 20  # tokens, where a text is not cut into windows


class Encoder:
    """`bos` says whether text opens with the BOS token. None leaves that to the tokenizer.

    `today` is the date that its chat template is told. A run that resumes sets it, before any chat, to its first day.
    """

    def __init__(self, model: Model | Checkpoint, tokenizer: ModelName | None = None, bos: bool | None = None) -> None:
        self.origin, self.name, self.spec = model.origin, model.origin.name, model.spec
        self._tokenizer_name, self.asked_bos = tokenizer, bos
        self.today: datetime.date | None = None

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        """A model that was made from tensors has only those of the tokenizer that is named."""
        if self.origin.settings or self._tokenizer_name is None:
            return self.origin.end_tokens
        return load_end_tokens(self._tokenizer_name)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self.origin.tokenizer if self._tokenizer_name is None else load_tokenizer(self._tokenizer_name)

    @functools.cached_property
    def optional_tokenizer(self) -> Tokenizer | None:
        """For work on token ids, which a model without a tokenizer can do too."""
        return self.tokenizer if self._tokenizer_name is not None or self.origin.has_tokenizer else None

    @functools.cached_property
    def chat_settings(self) -> tuple[dict[str, str], dict[str, str]]:
        """The named tokenizer's templates and their variables, or else the model's."""
        templates, tokens = chat_settings(self.tokenizer)
        if not templates and self._tokenizer_name is not None and self.origin.has_tokenizer:
            with contextlib.suppress(UnsupportedError):
                templates, tokens = chat_settings(self.origin.tokenizer)
        return templates, tokens

    @functools.cached_property
    def optional_chat(self) -> Chat | None:
        templates, tokens = self.chat_settings
        now = datetime.datetime.combine(self.today, datetime.time()) if self.today else None
        return Chat(self.tokenizer, templates, tokens, now) if templates else None

    @property
    def chat(self) -> Chat:
        if self.optional_chat is None:
            raise InputError(f"{self.name} has no chat template: name a model that has one with --tokenizer")
        return self.optional_chat

    def date_in_use(self) -> str | None:
        """`today`, if a template that was used may have written it."""
        templates = chat.templates.values() if (chat := vars(self).get("optional_chat")) else ()
        return str(self.today) if any("strftime_now" in each.source for each in templates) else None

    @property
    def bos(self) -> int | None:
        """The token that opens a text, if one does."""
        if self.asked_bos is False:
            return None
        tokenizer = self.optional_tokenizer
        bos = None if tokenizer is None else tokenizer.bos
        if self.asked_bos and bos is None and (tokenizer is None or (bos := tokenizer.bos_token) is None):
            lack = "names none" if tokenizer else "has no tokenizer to name one"
            raise InputError(f"a BOS token is asked for, but {self._tokenizer_name or self.name} {lack}")
        return None if bos is None else int(as_sequence(bos, self.spec.vocab)[0])

    def with_bos(self, bos: bool | None) -> "Encoder":
        other = copy.copy(self)
        other.asked_bos = bos
        return other

    def bos_of(self, text: Text) -> int | None:
        """Token ids are taken as they are given, unless BOS was asked for."""
        return self.bos if isinstance(text.content, str) or self.asked_bos else None

    def encode(self, text: str, enough: float = np.inf) -> np.ndarray:
        """Adds no token, and may stop once it has more than `enough`.

        A long text goes in stretches: whole, it takes hundreds of times its size, and the library aborts without that.
        """
        if len(text) <= STRETCH:
            return self.tokenizer.encode(text)
        parts, count = [], 0
        for ids, _ in tokenise([text], self.tokenizer):
            parts.append(ids.astype(np.int32))
            if (count := count + len(ids)) > enough:
                break
        return np.concatenate(parts)

    def sequence(self, text: Text) -> np.ndarray:
        """A whole text as the model would be prompted with it. One that begins with BOS does not get a second."""
        bos = self.bos_of(text)
        tokens = self.encode(text.content, LONGEST_SEQUENCE) if isinstance(text.content, str) else text.content
        if len(tokens) > LONGEST_SEQUENCE:
            raise InputError(f"{text.name} is too long: one sequence can have at most {LONGEST_SEQUENCE} tokens")
        if bos is not None and tokens[:1].tolist() != [bos]:
            tokens = np.concatenate([[bos], tokens])
        return as_sequence(tokens, self.spec.vocab)

    def labels(self, tokens: np.ndarray) -> list[str]:
        """Each token's text, or its id if the model has no tokenizer that can be read."""
        with contextlib.suppress(UnsupportedError):
            if tokenizer := self.optional_tokenizer:
                return [tokenizer.decode([token]) for token in tokens]
        return list(map(str, tokens))
