"""A batch whose rows come and go.

Prompts are read beside it, a few of like length at a time, in pieces of one shape. So little of the work is padding,
and few programs are compiled.
"""

import functools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxref.generation.choosing import Choice, Chooser
from jaxref.generation.continuation import LONGEST, Continuation
from jaxref.generation.loop import Progress, Rows, generated
from jaxref.kernels.span import Span
from jaxref.kernels.tiles import bucket, tiles
from jaxref.running import programs
from jaxref.running.advancing import advanced, empty_state, grown
from jaxref.running.batching import chunk_length
from jaxref.running.compiling import compiled_with
from jaxref.running.executor import Executor
from jaxref.running.mesh import by_rows, on_host, size_of, split_by_rows
from jaxref.running.options import Options
from jaxref.running.reader import capacity_for
from jaxref.running.stacking import Stacked
from jaxref.spec import Spec
from jaxref.state import State

STEPS_AT_ONCE = 16  # on an accelerator: few enough that text still streams
WORTH_COMPILING = 20  # steps of a smaller batch
FIRST_ROOM = 1024  # new tokens that a cache has room for before it must grow


class Batch:
    """The rows that generate, and those whose prompts have been read and that wait for a place on their device."""

    def __init__(
        self, executor: Executor, options: Options, chooser: Chooser, size: int, first: Sequence[Continuation]
    ) -> None:
        self._executor, self._options, self._chooser, self._size = executor, options, chooser, size
        self._spec, self._devices = executor.spec, size_of(executor.mesh)
        self.slots: list[Continuation | None] = [None] * (size * self._devices)
        self._rows: Rows | None = None
        self._ready: Rows | None = None
        self._unplaced: dict[int, Continuation] = {}  # by their rows among the ready
        self._capacity = 0
        self._make_room(first)
        longest, tokens = max(len(each.prompt) for each in first), chunk_length(executor)
        self._read_at_once = max(1, min(-(-size // 4), tokens // max(16, longest // 8)))
        most = tokens // self._read_at_once
        piece = min(most, max(16, longest // 4, most // 4)) if size > 1 else most
        self._piece, self._largest_piece = 1, 1 << piece.bit_length() - 1

    @property
    def busy(self) -> bool:
        return any(self.slots) or bool(self._unplaced)

    @property
    def wants_prompts(self) -> bool:
        self._place()
        return not self._unplaced and None in self.slots

    @property
    def state(self) -> State:
        assert self._rows
        return self._rows.state

    def read(self, waiting: deque[Continuation], last: tuple[Continuation, State] | None) -> None:
        """Takes the next few prompts, and deals them out to the devices."""
        executor, options, count = self._executor, self._options, self._read_at_once * self._devices
        places = np.arange(count).reshape(self._devices, -1).T.ravel()[: len(waiting)].tolist()
        self._unplaced = {place: waiting.popleft() for place in places}
        self._ready = None  # its memory is wanted
        self._make_room(self._unplaced.values())
        group = [self._unplaced.get(place) for place in range(count)]
        prompts = [each.prompt if each else np.zeros(0, np.int32) for each in group]
        lengths, contexts = np.array(list(map(len, prompts))), _progress(self._spec, group).context
        self._piece = min(max(self._piece, bucket(int(lengths.max()))), self._largest_piece)
        if last and len(self.slots) == 1 and (known := _shared(self._spec, last[0], self._unplaced[0])):
            self._capacity = max(self._capacity, last[1].capacity)
            state, piece = _grown(last[1], self._capacity), min(self._piece, bucket(int(lengths[0]) - known))
        else:
            state = empty_state(executor, count, self._capacity, options.dtype)
            known, piece = 0, int(lengths.max()) if options.watch else self._piece  # a hook sees a prompt whole
        logits = None
        for offset in range(known, lengths.max(), piece):
            span = Span.of([row[offset : offset + piece] for row in prompts], piece, lengths.clip(max=offset), contexts)
            finished = executor.run(span, state, options)
            state = advanced(finished, executor.mesh, in_place=True)
            if (ending := (offset < lengths) & (lengths <= offset + piece)).any():
                new = executor.last_logits(replace(finished, span=finished.span.replace(lengths=span.lengths)))
                logits = new if logits is None else _either(None, executor.mesh, None, self._split(ending, new, logits))
        seen = None
        if self._chooser.repetition_penalty is not None:
            seen = np.array([np.bincount(row, minlength=self._spec.vocab) > 0 for row in prompts])
        self._ready = Rows(state, *self._split(logits, seen))

    def advance(self, refills: bool) -> list[Continuation]:
        self._place()
        if not (refills or self._unplaced):
            self._shrink()
        running = [each for each in self.slots if each]
        steps = STEPS_AT_ONCE if tiles().stacks and not self._executor.streams else 1
        needed = max(len(each.prompt) + min(len(each.tokens) + steps, each.most(self._spec) - 1) for each in running)
        if needed > self._capacity:
            self._grow(max(needed, 3 * self._capacity // 2))
        # It is worth stopping once a few places are free.
        fewest = len(running) - len(running) // 16 if refills or self._unplaced else 1
        rows, self._rows, before = self._rows, None, _progress(self._spec, self.slots)
        assert rows
        self._rows, after, choices = generated(
            self._executor, self._options, self._chooser, rows, before, steps, fewest
        )
        counts, ends = on_host(after.made) - before.made, set(self._chooser.ends.tolist())
        columns = [on_host(each).tolist() for each in choices if each is not None]
        for slot, each in enumerate(self.slots):
            if each:
                each.take(self._spec, map(Choice, *(column[slot][: counts[slot]] for column in columns)), ends)
                self.slots[slot] = None if each.stop else each
        return running

    def _place(self) -> None:
        """Moves rows that are ready to free slots of their own devices."""
        targets = np.full(self._read_at_once * self._devices, self._size, np.int32)
        for place in list(self._unplaced):
            first = place // self._read_at_once * self._size
            if None in (own := self.slots[first : first + self._size]):
                targets[place] = own.index(None)
                self.slots[first + targets[place]] = self._unplaced.pop(place)
        if (targets == self._size).all():
            return
        if len(self.slots) == 1:
            self._rows, self._ready = self._ready, None
        else:
            put = functools.partial(_put, self._size, self._executor.mesh, *self._split(targets))
            self._rows = _each_array(put, *filter(None, (self._ready, self._rows)))

    def _shrink(self) -> None:
        """To the rows that are left, if they are few and may have far to go. A CPU pays for each idle one."""
        running = [slot for slot, each in enumerate(self.slots) if each]
        if tiles().stacks or self._devices > 1 or not len(running) <= self._read_at_once < self._size:
            return
        if _progress(self._spec, self.slots).left.max() >= WORTH_COMPILING:
            self._size, self._ready = self._read_at_once, None
            self._rows = _each_array(functools.partial(_taken, np.resize(running, self._size)), cast(Rows, self._rows))
            self.slots = [self.slots[slot] for slot in running] + [None] * (self._size - len(running))

    def _make_room(self, wanted: Iterable[Continuation]) -> None:
        needed = max(len(each.prompt) + min(each.most(self._spec) - 1, FIRST_ROOM) for each in wanted)
        if needed > self._capacity:
            self._grow(max(needed, 16))

    def _grow(self, needed: int) -> None:
        """A lone row has room to spare, so that a chat does not compile again at each turn."""
        self._capacity = capacity = capacity_for(needed) if len(self.slots) == 1 else bucket(needed)
        self._rows, self._ready = (
            rows and rows.replace(state=_grown(rows.state, capacity)) for rows in (self._rows, self._ready)
        )

    def _split(self, *arrays: Any) -> Any:
        return split_by_rows(arrays, self._executor.mesh)


def _grown(state: State, capacity: int) -> State:
    """Like an empty one of that size. Each row's own context is in its progress."""
    return state if state.capacity == capacity else grown(state, capacity).replace(context=capacity)


def _progress(spec: Spec, slots: Sequence[Continuation | None]) -> Progress:
    def numbers(each: Continuation | None) -> tuple[int, ...]:
        if each is None:
            return 0, 0, 1, 0, 0, 0
        made, context = len(each.tokens), min(each.context or len(each.prompt), LONGEST)
        seeds = (word % 2**32 for word in (each.seed >> 32, each.seed, each.number))
        return each.most(spec) - made, each.made_before + made, context, *seeds

    table = np.array(list(map(numbers, slots)), np.int64)
    left, made, context = table[:, :3].T.astype(np.int32)
    return Progress(left, made, context, table[:, 3:].astype(np.uint32))


def _shared(spec: Spec, earlier: Continuation, later: Continuation) -> int:
    """How many tokens the earlier one has read, if they all open the later one's prompt, under the same rope."""
    read = [*earlier.prompt.tolist(), *earlier.tokens[:-1]]
    is_long = {(each.context or len(each.prompt)) > (spec.short_context or sys.maxsize) for each in (earlier, later)}
    return len(read) if len(is_long) == 1 and later.prompt[:-1][: len(read)].tolist() == read else 0


@programs.program
def _either(_: None, __: None, given: tuple[Array, Array, Array]) -> Array:
    return jnp.where(given[0][:, None, None], *given[1:])


def _each_array(function: Callable[..., Array], *rows: Rows) -> Rows:
    """`function(the batch's axis, an array of each)`. So equal layers share a program, which a CPU compiles slowly."""

    def of_part(*parts: Any) -> Any:
        return jax.tree.map(functools.partial(function, int(isinstance(parts[0], Stacked))), *parts)

    return jax.tree.map(of_part, *rows, is_leaf=lambda node: isinstance(node, Stacked))


@compiled_with("size", "mesh", "axis", donated="kept")
def _put(size: int, mesh: Mesh | None, targets: Array, axis: int, new: Array, kept: Array | None = None) -> Array:
    """Each device's new rows go to their targets among its `size`, or nowhere. The others are `kept`, or else 0."""

    def on_device(_: None, own: tuple) -> Array:
        targets, new, kept = own
        kept = jnp.zeros((*new.shape[:axis], size, *new.shape[axis + 1 :]), new.dtype) if kept is None else kept
        return kept.at[(slice(None),) * axis + (targets,)].set(new, mode="drop")

    return by_rows(mesh, on_device, None, (targets, new, kept))


@compiled_with("axis")
def _taken(sources: np.ndarray, axis: int, array: Array) -> Array:
    return jnp.take(array, sources, axis, mode="clip")
