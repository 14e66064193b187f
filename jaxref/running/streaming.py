"""The weights of a model that is larger than its budget: each weight is read when it is needed.

A block's small weights are read before it runs. Its experts and tables, and the head, are read from within the program,
which alone knows the entries that it needs. For many tokens or many runs they too are read before, if there is room.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.layout import check_tied_copy
from jaxref.loading.placement import Placement
from jaxref.running.allocator import return_freed_memory
from jaxref.running.arriving import arrived
from jaxref.running.budget import is_stack, plan_streaming
from jaxref.running.compiling import host_device
from jaxref.running.uploading import Upload, in_this_setting
from jaxref.spec import Place, TowerLayer
from jaxref.weights.matrix import Matrix, Weights
from jaxref.weights.scaled_rows import from_words

FEWEST_ROWS = 64  # of the head, at once
# From so many tokens on nearly every expert is needed, and it is quicker to read them all ahead.
FEWEST_TOKENS, TOKENS_FOR_AN_EXPERT = 512, 4
HEAD = (None, True)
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
        imitated = dtype == np.float64 and jax.default_backend() == "tpu"
        data = from_words(data) if imitated else lax.bitcast_convert_type(data, dtype)
        return Matrix(data, self.kind, self.columns, low_rank, shared=self.shared, asks=self.asks, bits=self.bits)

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
        self._checkpoint, self._source, self._plan = checkpoint, source, plan_streaming(checkpoint, budget)
        self._number, self._weights = next(_NUMBERS), {(place, role): at for place, role, at in layout}
        self._keys, self._failures = list(self._weights), list[BaseException]()
        self._kept: dict[Place, Weights] = {}
        self._latest: dict[str, tuple[Any, np.ndarray]] = {}  # an expert with many visits is asked for again
        # The block in use and the next, by their places and whether they have their experts. Or else the head.
        self._passing: dict[tuple[Place, bool], Future[Weights]] = {}
        self._reader = ThreadPoolExecutor(1)
        _STREAMED[self._number] = self
        self._outer = self._read(None, whole=False)

    @property
    def outer(self) -> Weights:
        return self._outer | head.result() if (head := self._passing.get(HEAD)) else self._outer

    def block(self, place: Place, tokens: int, *, again: bool) -> Weights:
        """The next is read while the caller works, if the budget has room."""
        places = self._checkpoint.spec.places(place.tower if isinstance(place, TowerLayer) else None)
        whole = self._plan.blocks > 0 and (again or tokens >= self._tokens_for_all_experts)
        ahead = (self._plan.blocks if whole else self._plan.trunks) > 1
        wanted = [at for at in places[places.index(place) :][: 1 + ahead] if at not in self._kept]
        self._hold([(at, whole) for at in wanted])
        if place in self._kept:
            return self._kept[place]
        weights = self._waited_for((place, whole))
        if self._keeps(place):
            self._kept[place] = weights
        return weights

    def hold_head(self) -> None:
        self._hold([HEAD] * self._plan.whole_head)
        if self._plan.whole_head:
            self._waited_for(HEAD)

    def release(self) -> None:
        self._hold([])

    def _hold(self, wanted: list[tuple[Place, bool]]) -> None:
        """What is no longer wanted goes before anything is read."""
        wait([each for key, each in self._passing.items() if key not in wanted])
        self._passing = {key: each for key, each in self._passing.items() if key in wanted}
        for key in wanted:
            if key not in self._passing:
                self._passing[key] = self._reader.submit(in_this_setting(self._read), *key)

    def _waited_for(self, key: tuple[Place, bool]) -> Weights:
        """A read that failed is forgotten, so that it can be tried again."""
        weights = (future := self._passing.pop(key)).result()
        self._passing[key] = future
        return weights

    @functools.cached_property
    def _tokens_for_all_experts(self) -> int:
        counts = [at.shape[0] for at in self._weights.values() if is_stack(at)]
        return max(FEWEST_TOKENS, TOKENS_FOR_AN_EXPERT * max(counts, default=0))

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

    def _read(self, place: Place, whole: bool) -> Weights:
        """Of the ends, what is `whole` is the head's matrix alone."""
        upload, placements = Upload(self._checkpoint), self._checkpoint.layout.of(place)
        if (place, whole) == HEAD:
            placements = {(role := self._checkpoint.spec.head.role): placements[role]}

        def weight(role: str, at: Placement) -> Any:
            if not at.declared.sliced or self._keeps(place) or (whole and (place is None or is_stack(at))):
                return upload.weight([at])
            numbers: Any = np.array([self._number, self._keys.index((place, role))], np.int32)
            most_rows = max(self._plan.slice_bytes * at.shape[0] // at.held_bytes(self._source), FEWEST_ROWS)
            low_rank = self._source.low_rank.get(at.key)
            unread = Unread(numbers, at.kind(self._source), at.shape[-1], low_rank, at.held(self._source), most_rows)
            return jax.device_put(unread.replace(shared=at.shared(self._source), asks=at.asks(self._source)))

        weights = {role: weight(role, at) for role, at in placements.items()}
        upload.start()
        return arrived(weights)
