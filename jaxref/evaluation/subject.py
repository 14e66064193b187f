"""A model as a command names it: its checkpoint and skill, its tokenizer, and where it runs."""

import contextlib
import functools
import hashlib
import platform
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

from jaxref import __version__
from jaxref.arithmetic.modes import Arithmetic
from jaxref.checkpoint.locate import ModelName
from jaxref.checkpoint.opening import bind, open_checkpoint
from jaxref.checkpoint.skill import Fingerprint, with_skill
from jaxref.checkpoint.tokenizer import Tokenizer, has_tokenizer, load_tokenizer, tokenizer_of
from jaxref.errors import UnsupportedError
from jaxref.evaluation.devices import ONE_DEVICE, Devices
from jaxref.evaluation.text import Text
from jaxref.running.budget import parse_bytes
from jaxref.running.driver import Driver
from jaxref.running.streaming import WeightStore
from jaxref.tokens import as_sequence


class Subject:
    def __init__(
        self,
        model: ModelName,
        *,
        tokenizer: ModelName | None = None,
        budget: int | str | None = None,
        skill: Path | None = None,
        devices: Devices = ONE_DEVICE,
        headers_only: bool = False,
    ) -> None:
        self._budget = None if budget is None else parse_bytes(budget)
        self._tokenizer_name, self._skill, self._devices = tokenizer, skill, devices
        self.name = str(model)
        self.checkpoint = open_checkpoint(model, headers_only=headers_only)
        if skill is not None:
            self.checkpoint = with_skill(self.checkpoint, skill)
        self.spec, self.source = self.checkpoint.spec, self.checkpoint.source

    @functools.cached_property
    def weights(self) -> WeightStore:
        return WeightStore(*bind(self.spec, self.source), self.source, self._budget)

    @functools.cached_property
    def driver(self) -> Driver:
        """Runs batches on the chosen devices."""
        return self._devices.driver(self.weights)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return tokenizer_of(self.checkpoint) if self._tokenizer_name is None else load_tokenizer(self._tokenizer_name)

    @functools.cached_property
    def optional_tokenizer(self) -> Tokenizer | None:
        """For work on token ids, which a model without a tokenizer can do too."""
        return self.tokenizer if self._tokenizer_name is not None or has_tokenizer(self.checkpoint) else None

    @property
    def bos(self) -> int | None:
        bos = self.optional_tokenizer.bos if self.optional_tokenizer else None
        return None if bos is None else int(as_sequence(bos, self.spec.vocab)[0])

    def sequence(self, text: Text) -> np.ndarray:
        """Token ids as they are given, or text as the model would be prompted with it: after one BOS, if it has one."""
        if not isinstance(text.content, str):
            return as_sequence(text.content, self.spec.vocab)
        tokens, bos = self.tokenizer.encode(text.content).tolist(), self.tokenizer.bos
        return as_sequence(tokens if bos is None or tokens[:1] == [bos] else [bos, *tokens], self.spec.vocab)

    def labels(self, tokens: np.ndarray) -> list[str]:
        """Each token's text, or its id if the model has no tokenizer that can be read."""
        with contextlib.suppress(UnsupportedError):
            if tokenizer := self.optional_tokenizer:
                return [tokenizer.decode([token]) for token in tokens]
        return list(map(str, tokens))

    def fingerprint(self) -> dict[str, str | None]:
        """Digests of what the model computes and of how it tokenises, wherever its files lie. Reads every weight."""
        digest = hashlib.sha256(f"{self.spec!r} {Fingerprint.of(self.checkpoint).sha256}".encode())
        tokenizer = self.optional_tokenizer
        return {
            "model": digest.hexdigest(),
            "tokenizer": hashlib.sha256(tokenizer.backend.to_str().encode()).hexdigest() if tokenizer else None,
        }

    def describe(self, arithmetic: Arithmetic, dtype: Any = np.float64) -> dict[str, Any]:
        """What lies behind a result."""
        return {
            "model": self.name,
            "skill": None if self._skill is None else str(self._skill),
            "family": self.spec.family,
            "device": device_name(),
            "devices": len(self._devices.used(self.weights)),
            "hosts": jax.process_count(),
            "shard_weights": self._devices.shard_weights,
            "dtype": np.dtype(dtype).name,
            **{name: str(mode) for name, mode in vars(arithmetic).items()},
            "versions": versions(),
        }


def device_name() -> str:
    device = jax.local_devices()[0]
    return device.platform if device.platform == "cpu" else f"{device.platform} ({device.device_kind})"


def versions() -> dict[str, str]:
    libraries = {"jaxref": __version__, "jax": jax.__version__, "jaxlib": jaxlib.__version__, "numpy": np.__version__}
    return libraries | {"python": platform.python_version()}
