"""One sequence read a piece at a time, with caches that grow as needed."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxref.running.advancing import advanced, grown, padded_span
from jaxref.running.executor import Driver, Options, Pass
from jaxref.state import State, init_state

SMALLEST_CAPACITY = 512

Result = TypeVar("Result")


class SequenceRun:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.position = 0
        self.state: State | None = None

    def read(
        self, tokens: np.ndarray, options: Options, chunk: int, use: Callable[[Pass, int], Result]
    ) -> list[Result]:
        """Reads `chunk` tokens at a time, and calls `use` with each finished pass and its length.

        If anything fails, the position and the state are as they were. Rows beyond the position may have been written.
        """
        before = state = self._with_room(self.position + len(tokens), options)
        self.state, results = before, []
        try:
            for offset in range(0, len(tokens), chunk):
                piece = tokens[offset : offset + chunk]
                (finished,) = self.driver.run([(padded_span([piece], self.position + offset), state)], options)
                results.append(use(finished, len(piece)))
                state = advanced(finished, in_place=True)
        except BaseException:
            blocks = tuple(old.replace(cache=new.cache) for old, new in zip(before.blocks, state.blocks, strict=True))
            self.state = before.replace(blocks=blocks)
            raise
        self.state, self.position = state, self.position + len(tokens)
        return results

    def fork(self) -> "SequenceRun":
        fork = SequenceRun(self.driver)
        fork.position, fork.state = self.position, jax.tree.map(jnp.copy, self.state)
        return fork

    @property
    def intact(self) -> bool:
        """False only if an interrupt came between giving up the KV buffers and getting them back."""
        return self.state is None or not any(
            block.cache.keys.is_deleted() for block in self.state.blocks if block.cache
        )

    def _with_room(self, length: int, options: Options) -> State:
        if self.state is not None and length <= self.state.capacity:
            return self.state
        # Powers of two, and from 4,096 on quarters of them: few compilations, and little unused memory.
        step = max(SMALLEST_CAPACITY, 1 << ((length - 1).bit_length() - (3 if length > 4096 else 0)))
        capacity = -(-length // step) * step
        if self.state is None:
            return init_state(self.driver.spec, 1, capacity, dtype=options.dtype)
        return grown(self.state, capacity)
