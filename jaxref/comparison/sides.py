"""The two sides of `compare`, from their names to a result."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxref.comparison.predictions import compare, require_same_tokens, stored_windows
from jaxref.errors import InputError
from jaxref.evaluation.base_file import BaseReader, is_base_file
from jaxref.evaluation.distributions import Computed, Side
from jaxref.evaluation.documents import named_windows
from jaxref.evaluation.passages import with_whole_records
from jaxref.hooks.modes import EXACT, Arithmetic
from jaxref.running.budget import default_budget, parse_bytes
from jaxref.running.devices import ONE_DEVICE, Devices, computing_in
from jaxref.running.options import Options
from jaxref.running.store import WeightStore
from jaxref.subject import Subject
from jaxref.text.corpus import Corpus
from jaxref.text.files import with_first
from jaxref.text.protocols import DEFAULT_WINDOW, Protocol
from jaxref.text.windows import Window, Windowing

ONE_SIDE = "To change one model only, use --a-set, --b-set, --a-ignore-key or --b-ignore-key"


@dataclass(frozen=True)
class Entrant:
    name: str
    skill: Path | None = None
    arithmetic: Arithmetic = EXACT
    overrides: dict[str, Any] = field(default_factory=dict)
    ignore_keys: tuple[str, ...] = ()
    adapter: str | None = None


class Pair:
    """A model that stands on both sides is loaded once. Two models each get half of the budget.

    `overrides` and `ignore_keys` are for both models, and an entrant's own overrides win.
    """

    def __init__(
        self,
        a: Entrant,
        b: Entrant,
        tokenizer: str | None,
        budget: str | None,
        devices: Devices,
        *,
        overrides: dict[str, Any] | None = None,
        ignore_keys: list[str] | None = None,
        bos: bool | None = None,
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

        def subject_of(entrant: Entrant, devices: Devices) -> Subject:
            return Subject(
                entrant.name,
                tokenizer=tokenizer,
                budget=share,
                skill=entrant.skill,
                adapter=entrant.adapter,
                devices=devices,
                overrides=(overrides or {}) | entrant.overrides,
                ignore_keys=[*(ignore_keys or ()), *entrant.ignore_keys],
                bos=bos,
            )

        def opened(devices: Devices) -> list[Subject]:
            try:
                return [subject_of(entrant, devices) for entrant in ([b] if alone else [a, b])]
            except InputError as error:
                if alone or not (overrides or ignore_keys):
                    raise
                raise InputError(f"{str(error).rstrip('.')}. {ONE_SIDE}") from None

        subjects = opened(devices)
        if len({len(devices.used(subject.weights)) for subject in subjects}) > 1:  # one of them has to stream
            subjects = opened(ONE_DEVICE)
        self._a, self._b = subjects[0], subjects[-1]

    def stores(self) -> tuple[WeightStore, WeightStore]:
        if self._base:
            raise InputError(f"{self._entrants[0].name} is a base file, which holds no weights")
        return self._a.weights, self._b.weights

    def changes(self) -> dict[str, Any]:
        """What was changed in each side's settings."""
        sides = {"a": self._a, "b": self._b}
        return {f"{side}_{name}": value for side, subject in sides.items() for name, value in subject.changes().items()}

    def notes(self) -> list[str]:
        """Each says which model it is about, unless it is about all."""
        a, b = self._entrants
        of_b = self._b.notes(b.arithmetic)
        of_a = of_b if self._base else self._a.notes(a.arithmetic)
        only_a, only_b = ([note for note in own if note not in other] for own, other in ((of_a, of_b), (of_b, of_a)))
        return (
            [note for note in of_a if note in of_b]
            + [f"A: {note}" for note in only_a]
            + [f"B: {note}" for note in only_b]
        )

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
        windowing = Windowing(protocol or Protocol.WINDOWS, size, stride, max_windows, self._reader.bos)
        return with_whole_records(windowing, self._a, self._b) if window is None else windowing

    def compare(
        self,
        corpus: Corpus | None,
        windowing: Windowing,
        dtype: np.dtype,
        *,
        declared: bool,
        worst: int,
        batch: int | None,
        advance: Callable[[Window], None],
    ) -> dict[str, Any]:
        (a, b), base = self._entrants, self._base
        options = Options(windowing.window, dtype, b.arithmetic, declared=declared or base is not None)
        described = self._b.describe(b.arithmetic, dtype)
        if base:
            if base.geometry.vocab != self._b.spec.vocab:
                raise InputError(
                    f"{a.name} has a vocabulary of {base.geometry.vocab}, and {b.name} of {self._b.spec.vocab}"
                )
            base = BaseReader(a.name, described["devices"], dtype)
            named = stored_windows(a.name, base.windows(windowing.bos), corpus, self._b, windowing)
        elif corpus:
            require_same_tokens(self._a, self._b)
            named = named_windows(corpus, self._reader, windowing)
        else:
            raise InputError("give a TEXT to compare the models on, or --weights")
        named = with_first(named)[1]  # bad text is refused before any weight is read
        with computing_in(dtype):
            first: Side = base or Computed(self._a.executor, replace(options, arithmetic=a.arithmetic))
            second, tokenizer = Computed(self._b.executor, options), self._reader.optional_tokenizer
            result = compare(first, second, named, tokenizer, worst=worst, batch=batch, advance=advance)
        result["a"] |= {"model": a.name} if base else self._a.describe(a.arithmetic, dtype)
        result["b"] |= described
        result |= {"clipped_targets": base.clipped if base else None, "dtype": dtype.name}
        result |= {"files": corpus.accounts if corpus else [], "notes": self.notes() + (corpus.notes if corpus else [])}
        return result | windowing.describe() | {"normalised": sorted(corpus.normalised) if corpus else []}

    @property
    def _reader(self) -> Subject:
        """The side whose tokenizer reads the text."""
        return self._a if self._a.optional_tokenizer else self._b
