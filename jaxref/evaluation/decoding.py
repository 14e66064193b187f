"""Reads several sequences side by side, each at its own position, with caches that grow as needed."""

from collections.abc import Sequence

import numpy as np

from jaxref.layers.rope import long_rope
from jaxref.running.advancing import grown, padded_span
from jaxref.running.batching import chunk_length
from jaxref.running.executor import Driver, Options
from jaxref.running.mesh import empty_state, filled, next_state, on_host
from jaxref.running.reader import SMALLEST_CAPACITY
from jaxref.spec import Spec
from jaxref.state import State


def undeclared_room(spec: Spec, prompt: int) -> int | None:
    """How many tokens a run can read if its prompt chose LongRope's short factors. None if there is no such limit."""
    limits = (tables.original_context for tables in filter(None, map(long_rope, spec.blocks)))
    return min((limit for limit in limits if prompt <= limit), default=None)


class Decoder:
    def __init__(self, driver: Driver, options: Options) -> None:
        self._driver, self._options = driver, options
        self._state: State | None = None
        self._positions = np.zeros((), np.int32)

    def step(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        """Appends to each sequence, and gives the logits after its last new token, or NaN if it had none."""
        driver, chunk = self._driver, chunk_length(self._driver)
        padded = filled(driver, rows)
        lengths = np.array([len(row) for row in padded], np.int32)
        state = self._with_room(len(padded), int((self._positions + lengths).max()))
        logits = np.full((len(padded), driver.spec.vocab), np.nan)
        for start in range(0, lengths.max(), chunk):
            positions = self._positions + np.minimum(start, lengths)
            span = padded_span([row[start : start + chunk] for row in padded], positions)
            (finished,) = driver.run([(span, state)], self._options)
            if (ending := (start < lengths) & (lengths <= start + chunk)).any():
                logits[ending] = on_host(driver.logits(*finished.last(), self._options))[ending, 0]
            state = next_state(driver, finished)
        self._state, self._positions = state, self._positions + lengths
        return logits[: len(rows)]

    def _with_room(self, batch: int, length: int) -> State:
        capacity = max(SMALLEST_CAPACITY, 1 << (length - 1).bit_length())
        if self._state is None:
            return empty_state(self._driver, batch, capacity, self._options.dtype)
        return self._state if length <= self._state.capacity else grown(self._state, capacity)
