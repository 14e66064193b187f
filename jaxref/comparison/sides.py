"""The two sides of `compare`, from their names to a result."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxref.comparison.predictions import compare, require_same_tokens, stored_windows
from jaxref.comparison.weights import compare_weights
from jaxref.corpus.corpus import Corpus
from jaxref.corpus.encoder import Encoder
from jaxref.corpus.files import with_first
from jaxref.corpus.protocols import DEFAULT_WINDOW, Protocol
from jaxref.corpus.windows import Windowing
from jaxref.errors import InputError
from jaxref.evaluation.base_file import BaseReader, is_base_file
from jaxref.evaluation.distributions import Computed, Side
from jaxref.evaluation.documents import named_windows, with_whole_records
from jaxref.hooks.modes import EXACT, Arithmetic
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.opening import open_checkpoint
from jaxref.running.budget import default_budget, parse_bytes
from jaxref.running.devices import Devices, computing_in
from jaxref.running.executor import Executor
from jaxref.running.mesh import size_of
from jaxref.running.options import Options
from jaxref.running.provenance import describe, model_notes

ONE_SIDE = "To change one model only, use --a-set, --b-set, --a-ignore-key or --b-ignore-key"


@dataclass(frozen=True)
class Entrant:
    name: str
    skill: Path | None = None
    adapter: str | None = None
    arithmetic: Arithmetic = EXACT
    overrides: dict[str, Any] = field(default_factory=dict)
    ignore_keys: list[str] = field(default_factory=list)


class Comparison:
    """A model that stands on both sides is loaded once. Two models each get half of the budget.

    `overrides` and `ignore_keys` are for both models, and an entrant's own overrides win.
    """

    def __init__(
        self,
        a: Entrant,
        b: Entrant,
        overrides: dict[str, Any],
        ignore_keys: list[str],
        tokenizer: str | None,
        bos: bool | None,
        budget: str | None,
        devices: Devices,
    ) -> None:
        if is_base_file(b.name):
            raise InputError(f"{b.name} is a base file, which can only be A")
        self._entrants = a, b
        self._base = BaseReader(a.name) if is_base_file(a.name) else None
        if self._base and a != Entrant(a.name):
            raise InputError(f"{a.name} is a base file, which cannot take roundings, a skill, an adapter or settings")
        alone = self._base is not None or replace(a, arithmetic=b.arithmetic) == b
        share = None if budget is None else parse_bytes(budget) // (1 if alone else 2)
        if share is None and not alone and (devices.count or 1) == 1 and not devices.shard_weights:
            share = default_budget() // 2

        def opened(entrant: Entrant) -> Checkpoint:
            changed, ignored = overrides | entrant.overrides, ignore_keys + entrant.ignore_keys
            return open_checkpoint(
                entrant.name, overrides=changed, ignore_keys=ignored, skill=entrant.skill, adapter=entrant.adapter
            )

        try:
            checkpoints = [opened(entrant) for entrant in ([b] if alone else [a, b])]
        except InputError as error:
            if alone or not (overrides or ignore_keys):
                raise
            raise InputError(f"{str(error).rstrip('.')}. {ONE_SIDE}") from None
        executors = [devices.executor(each, share) for each in checkpoints]
        if len({size_of(each.mesh) for each in executors}) > 1:  # one of them has to stream
            executors = [Executor(each, budget=share) for each in checkpoints]
        self._a, self._b, self._checkpoints = executors[0], executors[-1], (checkpoints[0], checkpoints[-1])
        self._encoders = [Encoder(each, tokenizer, bos) for each in checkpoints]

    def compare_weights(self, advance: Callable[[int], None]) -> dict[str, Any]:
        if self._base:
            raise InputError(f"{self._entrants[0].name} is a base file, which holds no weights")
        result: dict[str, Any] = {"a": self._entrants[0].name, "b": self._entrants[1].name}
        for side, checkpoint in zip("ab", self._checkpoints, strict=True):
            result |= {f"{side}_{name}": value for name, value in checkpoint.origin.changes().items()}
        return result | compare_weights(*self._checkpoints, advance)

    def notes(self) -> list[str]:
        """Each says which model it is about, unless it is about all."""
        a, b = self._entrants
        of_b = model_notes(self._b.weights, b.arithmetic)
        of_a = of_b if self._base else model_notes(self._a.weights, a.arithmetic)
        notes = [note for note in of_a if note in of_b]
        notes += [f"A: {note}" for note in of_a if note not in of_b]
        return notes + [f"B: {note}" for note in of_b if note not in of_a]

    def windowing(
        self, protocol: Protocol | None, window: int | None, stride: int | None, max_windows: int | None
    ) -> Windowing:
        """A base file brings its own protocol and window."""
        if self._base:
            stored = self._base.geometry.window
            if protocol not in (None, Protocol.LLAMA_CPP) or window not in (None, stored):
                raise InputError(f"{self._entrants[0].name} was made with --protocol llama.cpp --window {stored}")
            protocol, window = Protocol.LLAMA_CPP, stored
        size = DEFAULT_WINDOW if window is None else window
        windowing = Windowing(protocol or Protocol.WINDOWS, size, stride, max_windows, self._encoder.bos)
        return with_whole_records(windowing, *self._encoders) if window is None else windowing

    def compare(
        self, corpus: Corpus | None, windowing: Windowing, dtype: np.dtype, *, declared: bool, **asked: Any
    ) -> dict[str, Any]:
        """`asked` is for `predictions.compare`."""
        (a, b), base = self._entrants, self._base
        options = Options(windowing.window, dtype, b.arithmetic, declared=declared or base is not None)
        described = describe(self._b, b.arithmetic, dtype)
        if base:
            if base.geometry.vocab != self._b.spec.vocab:
                raise InputError(
                    f"{a.name} has a vocabulary of {base.geometry.vocab}, and {b.name} of {self._b.spec.vocab}"
                )
            base = BaseReader(a.name, described["devices"], dtype)
            named = stored_windows(a.name, base.windows(windowing.bos), corpus, self._encoders[-1], windowing)
        elif corpus:
            require_same_tokens(self._encoders[0], self._encoders[-1])
            named = named_windows(corpus, self._encoder, windowing)
        else:
            raise InputError("give a TEXT to compare the models on, or --weights")
        named = with_first(named)[1]  # bad text is refused before any weight is read
        with computing_in(dtype):
            first: Side = base or Computed(self._a, replace(options, arithmetic=a.arithmetic))
            second, tokenizer = Computed(self._b, options), self._encoder.optional_tokenizer
            result = compare(first, second, named, tokenizer, **asked)
        result["a"] |= {"model": a.name} if base else describe(self._a, a.arithmetic, dtype)
        result["b"] |= described
        result |= {"clipped_targets": base.clipped if base else None, "dtype": dtype.name}
        result |= {"files": corpus.accounts if corpus else [], "notes": self.notes() + (corpus.notes if corpus else [])}
        return result | windowing.describe() | {"normalised": sorted(corpus.normalised) if corpus else []}

    @property
    def _encoder(self) -> Encoder:
        """The side whose tokenizer reads the text."""
        return self._encoders[0 if self._encoders[0].optional_tokenizer else -1]
