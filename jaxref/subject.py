"""A model as a command names it: its checkpoint, skill and adapter, its tokenizer, and where it runs."""

import contextlib
import copy
import datetime
import functools
import hashlib
import platform
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

from jaxref import __version__
from jaxref.boundary.tokens import as_sequence
from jaxref.checkpoint.locate import ModelName
from jaxref.errors import InputError, UnsupportedError
from jaxref.hooks.modes import Arithmetic
from jaxref.loading.opening import bind, open_checkpoint
from jaxref.loading.skill import Fingerprint
from jaxref.migrations import released_text
from jaxref.notes import model_notes
from jaxref.running.budget import parse_bytes
from jaxref.running.devices import ONE_DEVICE, Devices
from jaxref.running.executor import Executor
from jaxref.running.store import WeightStore
from jaxref.text.chat import Chat
from jaxref.text.files import Text
from jaxref.text.tokenising import STRETCH, tokenise
from jaxref.text.tokenizer import Tokenizer, chat_settings, end_tokens, has_tokenizer, load_tokenizer, tokenizer_of

LONGEST_SEQUENCE = 1 << 20  # tokens, where a text is not cut into windows


class Subject:
    """`bos` says whether text opens with the BOS token. None leaves that to the tokenizer.

    `today` is the date that its chat template is told. A run that resumes sets it, before any chat, to its first day.
    """

    def __init__(
        self,
        model: ModelName,
        *,
        tokenizer: ModelName | None = None,
        budget: int | str | None = None,
        skill: Path | None = None,
        adapter: ModelName | None = None,
        devices: Devices = ONE_DEVICE,
        headers_only: bool = False,
        overrides: Mapping[str, Any] | None = None,
        ignore_keys: Iterable[str] | None = None,
        bos: bool | None = None,
    ) -> None:
        self._budget = None if budget is None else parse_bytes(budget)
        self._tokenizer_name, self._skill, self._devices = tokenizer, skill, devices
        self.name, self.asked_bos = str(model), bos
        self.today: datetime.date | None = None
        self.checkpoint = open_checkpoint(
            model,
            headers_only=headers_only,
            overrides=overrides,
            ignore_keys=ignore_keys or (),
            skill=skill,
            adapter=adapter,
        )
        self.spec, self.source = self.checkpoint.spec, self.checkpoint.source

    @functools.cached_property
    def weights(self) -> WeightStore:
        return WeightStore(*bind(self.spec, self.source), self.source, self._budget)

    @functools.cached_property
    def executor(self) -> Executor:
        """Runs batches on the chosen devices."""
        return self._devices.executor(self.weights)

    @property
    def has_own_tokenizer(self) -> bool:
        return has_tokenizer(self.checkpoint)

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        return end_tokens(self.checkpoint)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return tokenizer_of(self.checkpoint) if self._tokenizer_name is None else load_tokenizer(self._tokenizer_name)

    @functools.cached_property
    def optional_tokenizer(self) -> Tokenizer | None:
        """For work on token ids, which a model without a tokenizer can do too."""
        return self.tokenizer if self._tokenizer_name is not None or self.has_own_tokenizer else None

    @functools.cached_property
    def chat_settings(self) -> tuple[dict[str, str], dict[str, str]]:
        """The named tokenizer's templates and their variables, or else the model's."""
        templates, tokens = chat_settings(self.tokenizer)
        if not templates and self._tokenizer_name is not None and self.has_own_tokenizer:
            with contextlib.suppress(UnsupportedError):
                templates, tokens = chat_settings(tokenizer_of(self.checkpoint))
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

    def with_bos(self, bos: bool | None) -> "Subject":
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

    def fingerprint(self) -> dict[str, str | None]:
        """Digests of what the model computes and of how it tokenises, wherever its files lie. Reads every weight."""
        digest = hashlib.sha256(f"{released_text(self.spec)} {Fingerprint.of(self.checkpoint).sha256}".encode())
        for key, term in self.source.low_rank.items():
            digest.update(repr((key, term.up.shape)).encode() + term.down.tobytes() + term.up.tobytes())
        tokenizer = self.optional_tokenizer
        return {
            "model": digest.hexdigest(),
            "tokenizer": hashlib.sha256(tokenizer.backend.to_str().encode()).hexdigest() if tokenizer else None,
        }

    def changes(self) -> dict[str, Any]:
        """What the user changed in the model's settings, as results and records state it."""
        overrides, ignored = self.checkpoint.overrides, self.checkpoint.ignored_keys
        return {"overrides": dict(sorted(overrides.items())), "ignored_keys": sorted(set(ignored))}

    def origin(self) -> dict[str, Any]:
        """What was laid over the checkpoint, and where its weights are."""
        return {
            "skill": None if self._skill is None else str(self._skill),
            "adapter": self.checkpoint.adapter,
            "devices": len(self._devices.used(self.weights)),
            "shard_weights": self._devices.shard_weights,
        }

    def notes(self, arithmetic: Arithmetic) -> list[str]:
        return model_notes(self.weights, arithmetic)

    def describe(self, arithmetic: Arithmetic, dtype: Any = np.float64) -> dict[str, Any]:
        """What lies behind a result."""
        return {
            "model": self.name,
            **self.origin(),
            **self.changes(),
            "family": self.spec.family,
            "device": device_name(),
            "hosts": jax.process_count(),
            "dtype": np.dtype(dtype).name,
            **{name: str(mode) for name, mode in vars(arithmetic).items()},
            "versions": versions(),
            "notes": self.notes(arithmetic),
        }


def device_name() -> str:
    device = jax.local_devices()[0]
    return device.platform if device.platform == "cpu" else f"{device.platform} ({device.device_kind})"


def versions() -> dict[str, str]:
    libraries = {"jaxref": __version__, "jax": jax.__version__, "jaxlib": jaxlib.__version__, "numpy": np.__version__}
    return libraries | {"python": platform.python_version()}
