"""The weights of a model that is larger than its budget: each weight is read when it is needed.

A block's small weights are read before it runs. Its experts and tables, and the head, are read from within the program,
which alone knows the entries that it needs.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.layout import check_tied_copy
from jaxref.running.allocator import return_freed_memory
from jaxref.running.budget import plan_streaming
from jaxref.running.compiling import host_device
from jaxref.spec import Place
from jaxref.weights.matrix import Matrix, Weights

FEWEST_ROWS = 64  # of the head, at once
# A program names a model by a number, which is data, so that equal layers still share one compilation.
_STREAMED: weakref.WeakValueDictionary[int, "Streaming"] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class Unread(Matrix):
    """A matrix that stays in its file. `data` holds the numbers of its model, and of the weight there."""

    stored: jax.ShapeDtypeStruct | Any = struct.field(pytree_node=False, default=None)
    most_rows: int = struct.field(pytree_node=False, default=0)

    in_memory = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stored.shape[:-1], self.columns)

    @property
    def rows_at_once(self) -> int:
        return self.most_rows

    def take(self, ids: Array) -> Matrix:
        shape, dtype = (*ids.shape, *self.stored.shape[1:]), self.stored.dtype
        # The callback's thread may not have x64 mode, which would narrow float64.
        sent = jax.ShapeDtypeStruct(*(((*shape, 2), np.uint32) if dtype == np.float64 else (shape, dtype)))
        data = jax.pure_callback(_fetch, sent, self.data, ids.clip(0, self.shape[0] - 1).astype(jnp.int32))
        low_rank = self.low_rank and self.low_rank.select(lambda factor: jnp.take(factor, ids, axis=0, mode="clip"))
        data = lax.bitcast_convert_type(data, dtype)
        return Matrix(data, self.kind, self.columns, low_rank, shared=self.shared, asks=self.asks)

    def member(self, index: Array) -> Matrix:
        return self.take(index).replace(shared={name: array[index] for name, array in self.shared.items()})

    def tile(self, first: Array, size: int) -> Matrix:
        return self.take(first + jnp.arange(size, dtype=jnp.int32))

    def values(self, dtype: Any) -> Array:
        return self.tile(jnp.int32(0), self.shape[0]).values(dtype)

    def minimums(self, dtype: Any) -> Array:
        return self.tile(jnp.int32(0), self.shape[0]).minimums(dtype)


def _fetch(numbers: Array, ids: Array) -> np.ndarray:
    model, weight = np.asarray(numbers).tolist()
    data = _STREAMED[model].entries(weight, np.asarray(ids))
    return data[..., None].view(np.uint32) if data.dtype == np.float64 else data


class Streaming:
    def __init__(self, checkpoint: Checkpoint, budget: int) -> None:
        layout, source = checkpoint.layout, checkpoint.source
        return_freed_memory()
        host_device("a model that is over its budget is read")
        check_tied_copy(layout, source)
        self._layout, self._source, self._plan = layout, source, plan_streaming(layout, source, budget)
        self._number, self._weights = next(_NUMBERS), {(place, role): at for place, role, at in layout}
        self._keys, self._failures = list(self._weights), list[BaseException]()
        self._kept: dict[Place, Weights] = {}
        self._latest: dict[str, tuple[Any, np.ndarray]] = {}  # an expert with many visits is asked for again
        _STREAMED[self._number] = self
        self.outer = jax.device_put(self._read(None))

    def each_block(self, layers: Sequence[Place]) -> Iterator[Weights]:
        """The next is read while the caller works, if the budget has room."""
        with ThreadPoolExecutor(1) as pool:
            ahead: list[Future[Weights]] = []
            for layer, following in itertools.zip_longest(layers, layers[1:]):
                with jax.ensure_compile_time_eval():  # what is kept must outlive a caller's jit
                    ready = [jax.device_put(ahead.pop().result() if ahead else self._read(layer))]
                if following is not None and self._plan.read_ahead:
                    ahead.append(pool.submit(self._read, following))
                if self._keeps(layer):
                    self._kept[layer] = ready[0]
                yield ready.pop()  # so that this frame does not keep it

    def call(self, program: Callable[..., Any], *arguments: Any) -> Any:
        """It waits, so that the weights can be freed, and raises whatever went wrong in a read."""
        earlier = len(self._failures)
        results = jax.block_until_ready(program(*arguments))
        self._latest.clear()
        if len(self._failures) > earlier:
            raise self._failures[earlier]
        return results

    def entries(self, weight: int, ids: np.ndarray) -> np.ndarray:
        (_, role), placement = self._keys[weight], self._weights[self._keys[weight]]
        if (latest := self._latest.pop(role, None)) is None or latest[0] != (weight, ids.tobytes(), ids.shape):
            try:
                numbers, places = np.unique(ids, return_inverse=True)
                data = np.asarray(placement.read(self._source, numbers).data)
                data = data if np.array_equal(numbers, ids.ravel()) else data[places.ravel()]
            except BaseException as error:  # a running program can only log an exception, so `call` raises it
                self._failures.append(error)
                held = placement.held(self._source)
                return np.zeros((*ids.shape, *held.shape[1:]), held.dtype)
            latest = (weight, ids.tobytes(), ids.shape), data.reshape(*ids.shape, *data.shape[1:])
        self._latest[role] = latest
        return latest[1]

    def _keeps(self, place: Place) -> bool:
        return isinstance(place, int) and place < self._plan.kept_layers

    def _read(self, place: Place) -> Weights:
        def weight(role: str) -> Any:
            at = self._weights[place, role]
            if not at.declared.sliced or self._keeps(place):
                return at.read(self._source)
            numbers: Any = np.array([self._number, self._keys.index((place, role))], np.int32)
            most_rows = max(self._plan.slice_bytes * at.shape[0] // at.held_bytes(self._source), FEWEST_ROWS)
            low_rank = self._source.low_rank.get(at.key)
            unread = Unread(numbers, at.kind(self._source), at.shape[-1], low_rank, at.held(self._source), most_rows)
            return unread.replace(shared=at.shared(self._source), asks=at.asks(self._source))

        return self._kept.get(place) or {role: weight(role) for role in self._layout.of(place)}
