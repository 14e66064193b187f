"""Takes any number of prompts through the loop. A row that finishes gives its place to the next prompt."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from jaxref.generation.batch import Batch
from jaxref.generation.choosing import Chooser
from jaxref.generation.continuation import LONGEST, Continuation, require_within_limit
from jaxref.kernels.tiles import bucket
from jaxref.model import Model
from jaxref.running.budget import model_bytes, room_for_rows, state_elements, usable_memory
from jaxref.running.executor import Executor
from jaxref.running.memory import accelerator_memory
from jaxref.running.mesh import size_of
from jaxref.running.options import Options
from jaxref.state import State

MOST_ROWS = 256  # on each device, unless more are asked for
BATCHES_SORTED = 4  # so many batches of prompts are read ahead, and put in order of length
LOGIT_COPIES = 8  # that a choice may hold


def rows_that_fit(executor: Executor, capacity: int, dtype: np.dtype) -> int:
    """On one device. It goes by sizes and not by what is free, so that every host reaches the same number."""
    spec, weights, room = executor.spec, executor.weights, room_for_rows()
    if accelerator_memory():
        in_memory = isinstance(weights, Model) and sum(leaf.nbytes for leaf in jax.tree.leaves(weights))
        room = max(room, (usable_memory() - (in_memory or model_bytes(weights.layout, weights.source))) // 2)  # type: ignore[union-attr]
    elements = 5 * state_elements(spec, capacity) // 4 + LOGIT_COPIES * spec.vocab  # a quarter more are being read
    return max(1, room // (elements * dtype.itemsize))


class Scheduler:
    """`batch` is the number of rows on each device. By default it is what fits, up to `most_rows`.

    With one row, what a prompt shares with the last sequence is not read twice, as in a chat.
    """

    def __init__(
        self,
        executor: Executor,
        options: Options,
        chooser: Chooser,
        batch: int | None = None,
        most_rows: int = MOST_ROWS,
    ) -> None:
        self._executor, self._options, self._chooser = executor, options, chooser
        self._batch, self._most_rows = 1 if options.watch else batch, min(most_rows, MOST_ROWS)
        self._last: tuple[Continuation, State] | None = None

    def finished(self, wanted: Iterable[Continuation]) -> Iterator[list[Continuation]]:
        """Those that are whole, in the order given, a few at a time."""
        taken = deque[Continuation]()

        def noted() -> Iterator[Continuation]:
            for each in wanted:
                taken.append(each)
                yield each

        for _ in self.advances(noted()):
            if whole := list(itertools.takewhile(lambda each: each.stop, taken)):
                yield [taken.popleft() for _ in whole]

    def advances(self, wanted: Iterable[Continuation]) -> Iterator[list[Continuation]]:
        """After every few steps, those that have grown."""
        devices, remaining, waiting = size_of(self._executor.mesh), iter(wanted), deque[Continuation]()

        def look_ahead() -> None:
            if taken := list(itertools.islice(remaining, 1)):
                taken += itertools.islice(remaining, min(BATCHES_SORTED * self._rows_for(taken) * devices, LONGEST) - 1)
                waiting.extend(sorted(taken, key=lambda each: -len(each.prompt)))

        def useful_rows() -> int:
            return min(self._rows_for(waiting), -(-len(waiting) // devices))

        look_ahead()
        while waiting:
            size, suits = useful_rows(), True
            batch = Batch(self._executor, self._options, self._chooser, size, waiting)
            while suits or batch.busy:
                while suits and batch.wants_prompts:
                    batch.read(waiting, self._last)
                    self._last = None
                    if not waiting:
                        look_ahead()
                    # Prompts of which fewer or many more would fit get a batch of their own, once this one is done.
                    suits = bool(waiting) and size <= self._rows_for(waiting) and useful_rows() < 2 * size
                advanced_rows = batch.advance(refills=suits)
                if len(batch.slots) == 1 and advanced_rows[0].stop not in (None, "text") and not self._options.watch:
                    self._last = advanced_rows[0], batch.state
                yield advanced_rows
                for each in advanced_rows:
                    if each.stop == "context":
                        require_within_limit(self._executor.spec, len(each.prompt) + len(each.tokens))

    def _rows_for(self, waiting: Iterable[Continuation]) -> int:
        spec = self._executor.spec
        longest = max(len(each.prompt) + each.most(spec) for each in waiting)
        return self._batch or min(self._most_rows, rows_that_fit(self._executor, bucket(longest), self._options.dtype))
