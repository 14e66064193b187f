"""Reads a whole model onto one device, in many threads. An accelerator gets it in pieces, which it puts in place.

So the host holds only a few pieces, the device never holds a weight twice, and reading and copying overlap.
"""

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.checkpoint.folders import MemoryFolder
from jaxref.checkpoint.source import Source
from jaxref.kernels.tiles import tiles
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.layout import check_tied_copy
from jaxref.loading.placement import Placement
from jaxref.model import Model
from jaxref.running.arriving import Arriving
from jaxref.running.stacking import Stacked, stretches_in
from jaxref.spec import Place
from jaxref.weights.matrix import Weights

PIECE_BYTES = 32 << 20
FEWEST_PIECES = 4  # that repay threads, or the compiling of a program to put them in place
MOST_THREADS = 16

# A member's number, with any range of its first axis. None is the whole of every member.
Piece = tuple[int, range | None] | None


class Upload:
    """Gathers the weights that are wanted, and then reads them in that order."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._bytes = 0
        self._checkpoint, self._jobs, self._futures = checkpoint, deque[Callable[[], None]](), list[Future]()

    def weight(self, members: Sequence[Placement], *, stacked: bool = False) -> Any:
        """One member's weight, or a stack of them, with its data `Arriving`."""
        source = self._checkpoint.source
        assembly = _Assembly(source, members, stacked)
        self._bytes += assembly.bytes
        self._futures.append(assembly.future)
        self._jobs += [functools.partial(in_this_setting(assembly.add), piece) for piece in assembly.pieces]
        rest = [at.holding(source, None) for at in members]
        rest = jax.device_put(jax.tree.map(lambda *each: np.stack(each), *rest) if stacked else rest[0])
        data = Arriving(assembly.outline, assembly.future.result)
        return rest.replace(data=data) if members[0].is_matrix else data

    def part(self, places: Sequence[Place], *, stacked: bool = False) -> Weights:
        parts = list(map(self._checkpoint.layout.of, places))
        return {role: self.weight([part[role] for part in parts], stacked=stacked) for role in parts[0]}

    @property
    def done(self) -> bool:
        while self._futures and self._futures[-1].done():
            self._futures.pop()
        return not self._futures

    def start(self) -> None:
        """It is done at once if there are few bytes, or if the source is the user's, which may not bear threads."""
        if self._bytes <= FEWEST_PIECES * PIECE_BYTES or isinstance(
            self._checkpoint.origin.location.folder, MemoryFolder
        ):
            while self._jobs:
                self._jobs.popleft()()
            return
        pool = ThreadPoolExecutor(threads := min(MOST_THREADS, os.cpu_count() or 1))

        def take_turn() -> None:
            """Each turn queues the next, which an interpreter that is exiting refuses. So it waits for no more."""
            with contextlib.suppress(IndexError, RuntimeError):
                self._jobs.popleft()()
                pool.submit(take_turn)

        for _ in range(threads):
            pool.submit(take_turn)


def in_this_setting(function: Callable[..., Any]) -> Callable[..., Any]:
    """For another thread, which has settings of its own. Without x64 mode, it would narrow float64 weights."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]

    def call(*arguments: Any) -> Any:
        with jax.enable_x64(True), jax.default_device(device):
            return function(*arguments)

    return call


class _Assembly:
    """The data of one weight."""

    def __init__(self, source: Source, members: Sequence[Placement], stacked: bool) -> None:
        self._source, self._members, self._stacked, held = source, members, stacked, members[0].held(source)
        self.outline = jax.ShapeDtypeStruct((len(members),) * stacked + held.shape, held.dtype)
        self.future, self._lock, self._array = Future[Array](), threading.Lock(), cast(Array, None)
        self.bytes, self.pieces = self.outline.size * held.dtype.itemsize, list[Piece]([None])
        if tiles().stacks and self.bytes > FEWEST_PIECES * PIECE_BYTES:
            count = -(-self.bytes // len(members) // PIECE_BYTES) if members[0].declared.sliced else 1
            if stacked or count > 1:
                self.pieces = [(at, rows) for at in range(len(members)) for rows in _equal_ranges(held.shape, count)]
        self._missing = len(self.pieces)

    def add(self, piece: Piece) -> None:
        try:
            if not self.future.done():
                self._add(piece)
        except Exception as error:
            with contextlib.suppress(InvalidStateError):  # another piece may have failed first
                self.future.set_exception(error)

    def _add(self, piece: Piece) -> None:
        if piece is None:
            each = [at.read_data(self._source) for at in self._members]
            self.future.set_result(jax.block_until_ready(jax.device_put(np.stack(each) if self._stacked else each[0])))
            return
        member, rows = piece
        data = jax.block_until_ready(jax.device_put(self._members[member].read_data(self._source, rows)))
        corner = np.array([member] * self._stacked + [rows.start if rows else 0], np.int32)
        with self._lock:
            whole = _zeros(self.outline) if self._array is None else self._array
            self._array, self._missing = _written(whole, data, corner), self._missing - 1
            if not self._missing:
                self.future.set_result(jax.block_until_ready(self._array))


def _equal_ranges(shape: tuple[int, ...], count: int) -> Sequence[range | None]:
    """The last may overlap the one before, so that one program writes them all."""
    if count == 1:
        return [None]
    size = -(-shape[0] // count)
    return [range(first := min(start, shape[0] - size), first + size) for start in range(0, shape[0], size)]


@functools.partial(jax.jit, static_argnums=0)
def _zeros(outline: jax.ShapeDtypeStruct) -> Array:
    return jnp.zeros(outline.shape, outline.dtype)


@functools.partial(jax.jit, donate_argnums=0)
def _written(whole: Array, piece: Array, corner: Array) -> Array:
    starts = [*corner, *[np.int32(0)] * (whole.ndim - len(corner))]
    return lax.dynamic_update_slice(whole, piece.reshape((1,) * (whole.ndim - piece.ndim) + piece.shape), starts)


def start_model(checkpoint: Checkpoint, *, stacked: bool) -> tuple[Model, Upload]:
    """A model whose weights are `Arriving`."""
    spec, layout, upload = checkpoint.spec, checkpoint.layout, Upload(checkpoint)
    check_tied_copy(layout, checkpoint.source)
    outer = upload.part([None])
    if stacked:
        blocks: Any = Stacked.of(stretches_in(checkpoint), functools.partial(upload.part, stacked=True))
    else:
        blocks = tuple(upload.part([layer]) for layer in spec.places())
    towers = {place: upload.part([place]) for place in layout.towers}
    upload.start()
    return Model(
        spec, layout, outer, blocks, towers=towers, origin=checkpoint.origin, unread_tower=checkpoint.unread_tower
    ), upload
