"""Runs the rows of a batch side by side on many devices, of one host or of several.

Each device runs the ordinary block function on its own rows, under `shard_map`. Left to the compiler, the experts' sort
and the attention's conditions would span the devices. Every host makes the same calls with the same arguments.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import struct
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxref.checkpoint.source import Source
from jaxref.kernels.tiles import round_up
from jaxref.layers import block, head
from jaxref.layers.head import Likelihood
from jaxref.loading.layout import Layout
from jaxref.model import check_tied_copy, read_weights
from jaxref.precision import in_x64
from jaxref.running.advancing import advanced
from jaxref.running.compiling import compiled
from jaxref.running.executor import TABLES, Driver, Options, Pass, Results
from jaxref.spec import Spec
from jaxref.state import Span, State, init_state
from jaxref.weights.matrix import Matrix, Weights

AXIS = "devices"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()


class Spread(struct.PyTreeNode):
    """An array whose first axis, of `length` entries, is padded and dealt out to the devices."""

    data: Array
    length: int = struct.field(pytree_node=False)


class OnMesh(Driver):
    """Each device holds all the weights, or with `shard_weights` a share, and gathers a block's as it runs it.

    A batch has a whole number of rows for each device.
    """

    @in_x64  # or float64 weights would be narrowed on their way to the devices
    def __init__(
        self, spec: Spec, layout: Layout, source: Source, devices: Sequence[Any], *, shard_weights: bool = False
    ) -> None:
        check_tied_copy(layout, source)
        self.spec, self.mesh, self.shard_weights = spec, Mesh(np.array(devices), (AXIS,)), shard_weights
        self.outer, *self.blocks = (self._held(read_weights(part, source)) for part in (layout.outer, *layout.blocks))
        self._head = self.outer["embedding" if spec.head.tied else "head"]
        self.head_kind = self._head.kind
        self.head_weights = {role: weight for role, weight in self.outer.items() if role not in TABLES}

    def run(self, batches: Sequence[tuple[Span, State | None]], options: Options) -> list[Pass]:
        return super().run([(self._by_rows(span), state) for span, state in batches], options)

    def embed(self, span: Span, dtype: np.dtype) -> Array:
        return self._call(_embed, (self.spec.embedding_scale, self.spec.streams, dtype), self.outer["embedding"], span)

    def run_blocks(self, passes: Sequence[Pass], options: Options, layers: range) -> None:
        for layer in layers:
            weights, (spec, controls) = self.blocks[layer], self.block_and_controls(layer, options)
            for each in passes:
                rows = each.state_of(layer), each.stream, each.span
                each.accept(self._call(_block, spec, weights, rows, controls), options)

    def head_slices(self) -> Iterator[tuple[int, Matrix]]:
        yield 0, self._head

    def logits(self, stream: Array, start: Array | np.ndarray, options: Options) -> Array:
        return self._through_head(head.logits, (stream, start), options)

    def likelihoods(
        self, passes: Sequence[Pass], targets: Sequence[Array | np.ndarray], options: Options
    ) -> list[Likelihood]:
        return [
            self._through_head(head.likelihood, (each.stream, each.span.start, wanted), options)
            for each, wanted in zip(passes, targets, strict=True)
        ]

    def settled(self, results: Results) -> Results:
        # Virtual CPU devices share a few threads, on which the gathers of two queued programs can block each other.
        waits = self.shard_weights and self.mesh.devices[0].platform == "cpu"
        return jax.block_until_ready(results) if waits else results

    def _through_head(self, function: Callable[..., Any], rows: tuple, options: Options) -> Any:
        weights, controls = (self.head_weights, self._head), options.controls(self.spec.layers)
        return self._call(_head, (function, self.spec.head), weights, self._by_rows(rows), controls)

    def _call(self, function: Callable[..., Any], static: Any, weights: Any, rows: Any, shared: Any = None) -> Any:
        return self.settled(_program(function, static, self.mesh, self.shard_weights)(weights, rows, shared))

    def _held(self, weights: Weights) -> Weights:
        def spread(array: np.ndarray) -> Spread:
            filling = [(0, round_up(len(array), self.mesh.size) - len(array))] + [(0, 0)] * (array.ndim - 1)
            return Spread(self._placed(np.pad(array, filling), SPLIT), len(array))

        return jax.tree.map(spread if self.shard_weights else lambda array: self._placed(array, WHOLE), weights)

    def _by_rows(self, arrays: Any) -> Any:
        def place(array: Any) -> Array:
            spans_devices = isinstance(array, Array) and len(array.sharding.device_set) > 1
            return array if spans_devices else self._placed(np.asarray(array), SPLIT)

        return jax.tree.map(place, arrays)

    def _placed(self, array: np.ndarray, partition: PartitionSpec) -> Array:
        return jax.make_array_from_callback(array.shape, NamedSharding(self.mesh, partition), array.__getitem__)


def device_count(driver: Driver) -> int:
    return driver.mesh.size if isinstance(driver, OnMesh) else 1


def filled(driver: Driver, rows: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The rows, then empty ones until each device has as many."""
    return [*rows, *[np.zeros(0, np.int32)] * (-len(rows) % device_count(driver))]


def empty_state(driver: Driver, batch: int, capacity: int, dtype: np.dtype) -> State:
    if isinstance(driver, OnMesh):
        return _program(_init, (driver.spec, batch // driver.mesh.size, capacity, dtype), driver.mesh)((), (), None)
    return init_state(driver.spec, batch, capacity, dtype=dtype)


def next_state(driver: Driver, finished: Pass) -> State:
    """The state after a pass, whose own state must not be used again."""
    if isinstance(driver, OnMesh):
        advance = _program(_advance, None, driver.mesh, True, donated=(0,))
        return advance(finished.state, (finished.span, finished.stream, finished.updates), None)
    return advanced(finished, in_place=True)


def on_host(array: Array) -> np.ndarray:
    """All of an array, on every host."""
    return np.asarray(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))


@functools.lru_cache(maxsize=256)
def _program(
    function: Callable[..., Any], static: Any, mesh: Mesh, split: bool = False, donated: tuple[int, ...] = ()
) -> Callable[..., Any]:
    """`function(static, held, rows, shared)` on each device. `held` is `split` among them, or whole on each."""

    def on_device(held: Any, rows: Any, shared: Any) -> Any:
        whole = jax.tree.map(_gathered, held, is_leaf=lambda leaf: isinstance(leaf, Spread))
        return function(static, whole, rows, shared)

    partitions = SPLIT if split else WHOLE, SPLIT, WHOLE
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=partitions, out_specs=SPLIT, check_vma=False)
    return jax.jit(mapped, donate_argnums=donated) if donated else compiled(mapped)


def _gathered(leaf: Spread | Array) -> Array:
    return lax.all_gather(leaf.data, AXIS, tiled=True)[: leaf.length] if isinstance(leaf, Spread) else leaf


def _embed(settings: tuple, table: Matrix, span: Span, _: None) -> Array:
    return head.embed(table, span.tokens, *settings)


def _block(spec: Any, weights: Weights, rows: tuple, controls: Any) -> block.BlockOutput:
    state, stream, span = rows
    return block.block(spec, weights, state, stream, span, controls)


def _head(static: tuple, weights: tuple, rows: tuple, controls: Any) -> Any:
    function, spec = static
    return function(spec, *weights, *rows, controls)


def _init(settings: tuple, *_: Any) -> State:
    spec, batch, capacity, dtype = settings
    return init_state(spec, batch, capacity, dtype=dtype)


def _advance(_: None, state: State, rows: tuple, __: None) -> State:
    span, stream, updates = rows
    return advanced(Pass(span, state, stream, updates))
