"""Reads sequences side by side, each at its own position, a chunk at a time, with caches that grow as needed."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxref.kernels.span import Span
from jaxref.kernels.tiles import bucket, round_up
from jaxref.running.advancing import advanced, caches_of, empty_state, grown, laid_out, with_caches
from jaxref.running.batching import chunk_length
from jaxref.running.executor import Executor, Pass
from jaxref.running.images import Seen
from jaxref.running.mesh import filled, on_host
from jaxref.running.one_token import StepOperands, step, step_operands
from jaxref.running.options import Options
from jaxref.state import State, after_images, require_positions

SMALLEST_CAPACITY = 512


def capacity_for(length: int) -> int:
    """Powers of two, and from 4,096 on quarters of them: few compilations, and little unused memory."""
    return round_up(length, max(SMALLEST_CAPACITY, 1 << ((length - 1).bit_length() - 3 * (length > 4096))))


class Reader:
    """`contexts` gives each row its own, in place of the options'."""

    def __init__(self, executor: Executor, contexts: Sequence[int] | None = None) -> None:
        self.executor, self._contexts = executor, contexts
        self.positions: Any = np.zeros((), np.int32)
        self.state: State | None = None

    def read(
        self,
        rows: Sequence[np.ndarray],
        options: Options,
        chunk: int | None = None,
        *,
        final: bool = False,
        seen: Seen | None = None,
    ) -> Iterator[tuple[int, Pass]]:
        """Appends to each sequence, and gives each chunk's offset and its pass. After a `final` read there is no other.

        The positions and the state move only once every pass has been taken. Until then, only rows beyond them change.
        """
        executor, chunk, rows = self.executor, chunk or chunk_length(self.executor), filled(rows, self.executor.mesh)
        lengths, state = np.array([len(row) for row in rows], np.int32), None
        contexts = self._contexts_of(len(rows), options)
        if options.watch or seen:  # a hook sees a call whole, and an image's tokens may see ahead
            chunk = int(lengths.max())
        if not final or self.state is not None or lengths.max() > chunk:
            state = self.state = self.with_room(len(rows), int((self.positions + lengths).max()), options.dtype)
        for offset in range(0, lengths.max(), chunk):
            pieces, time = (
                [row[offset : offset + chunk] for row in rows],
                bucket(min(int(lengths.max()) - offset, chunk)),
            )
            span = Span.of(
                pieces, chunk if options.watch.patches else time, self.positions + np.minimum(offset, lengths), contexts
            )
            finished = executor.run(after_images(state, seen.into(span) if seen else span), state, options)
            if self.state is not None:
                state = advanced(finished, executor.mesh, in_place=True)
                self.state = self.state.replace(blocks=with_caches(self.state.blocks, caches_of(state.blocks)))
            yield offset, finished
        self.state, self.positions = state, self.positions + lengths

    def next_logits(
        self,
        rows: Sequence[np.ndarray],
        options: Options,
        keep: Callable[[Pass], None] | None = None,
        seen: Seen | None = None,
    ) -> np.ndarray:
        """Appends to each sequence, and gives the logits after its last new token, or NaN if it had none."""
        one_each = keep is None and seen is None and all(len(row) == 1 for row in rows)
        if one_each and (operands := step_operands(self.executor, options)):
            return self._step(operands, rows, options)
        executor, last = self.executor, np.array([len(row) for row in filled(rows, self.executor.mesh)]) - 1
        logits = np.full((len(last), executor.spec.vocab), np.nan)
        for offset, finished in self.read(rows, options, seen=seen):
            if keep:
                keep(finished)
            if (ending := (offset <= last) & (last < offset + finished.stream.shape[1])).any():
                at_last = executor.window(finished.stream, finished.span, last - offset, 1)
                np.copyto(logits, on_host(executor.logits(*at_last, options))[:, 0], where=ending[:, None])
        return logits[: len(rows)]

    def _step(self, operands: StepOperands, rows: Sequence[np.ndarray], options: Options) -> np.ndarray:
        span = Span.of(rows, 1, self.positions, self._contexts_of(len(rows), options))
        self.state = self.with_room(len(rows), int(span.start.max()) + 1, options.dtype)
        state, logits = step(operands, self.state, span)
        logits.copy_to_host_async()
        on_the_host = np.array(logits, np.float64)
        self.state, self.positions = state, np.asarray(span.start) + 1
        return on_the_host

    def _contexts_of(self, rows: int, options: Options) -> Any:
        return options.context if self._contexts is None else np.resize(self._contexts, rows)

    def start_from(self, state: State) -> None:
        """The state itself is left as it is."""
        self.state, self.positions = laid_out(self.executor, jax.tree.map(jnp.array, state)), np.array(state.position)

    def fork(self) -> "Reader":
        fork = copy.copy(self)
        fork.state = jax.tree.map(jnp.copy, self.state)
        return fork

    @property
    def intact(self) -> bool:
        """False only if an interrupt came between giving up the KV buffers and getting them back."""
        return not any(array.is_deleted() for array in jax.tree.leaves(self.state))

    def with_room(self, batch: int, length: int, dtype: np.dtype) -> State:
        require_positions(self.executor.spec, length)
        if self.state is not None and length <= self.state.capacity:
            return self.state
        capacity = capacity_for(length)
        return empty_state(self.executor, batch, capacity, dtype) if self.state is None else grown(self.state, capacity)
