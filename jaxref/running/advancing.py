"""Makes a state, moves it past the tokens of a finished pass, and gives it more room."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.sharding import Mesh

from jaxref.kernels.cache import append_rows
from jaxref.kernels.span import pad_time
from jaxref.kernels.tiles import tiles
from jaxref.layers.block import BlockState
from jaxref.running.compiling import compiled
from jaxref.running.executor import Executor, Pass
from jaxref.running.mesh import Split, by_rows, size_of
from jaxref.running.programs import program
from jaxref.running.sharding import callers_split
from jaxref.running.stacking import Stacked
from jaxref.state import State, init_state


def empty_state(executor: Executor, batch: int, capacity: int, dtype: np.dtype) -> State:
    """Laid out as the weights are."""
    stretches = executor.stacked.stretches if executor.stacked else None
    return _empty(
        (executor.spec, stretches, batch // size_of(executor.mesh), capacity, dtype), executor.mesh, None, None
    )


@program
def _empty(settings: tuple, *_: None) -> State:
    spec, stretches, batch, capacity, dtype = settings
    state = init_state(spec, batch, capacity, dtype=dtype)
    return state.replace(blocks=_stacked(stretches, state.blocks)) if stretches else state


def laid_out(executor: Executor, state: State) -> State:
    return state.replace(blocks=_stacked(executor.stacked.stretches, state.blocks)) if executor.stacked else state


def advanced(finished: Pass, mesh: Mesh | None = None, *, in_place: bool = False) -> State:
    """The next state. `in_place` takes over the old state's KV buffers, and writes only beyond its positions."""
    state, updates = finished.state, finished.updates
    assert state is not None
    if isinstance(state.blocks, Stacked) and not isinstance(updates, Stacked):
        updates = _stacked(state.blocks.stretches, updates)
    append: Any = _append_in_place if in_place else _append_to_copy
    caches, call = caches_of(state.blocks), (caches_of(updates), finished.span, finished.stream)
    append = functools.partial(append, mesh or callers_split(None, call))
    if tiles().stacks or isinstance(caches, Stacked) or isinstance(finished.stream, Tracer):
        caches, position = append(caches, call)
    else:  # a CPU compiles each write anew, so equal blocks share one program
        caches, (position, *_) = zip(
            *(append(old, (new, *call[1:])) for old, new in zip(caches, call[0], strict=True)), strict=True
        )
    if (span := finished.span).segment_starts is not None:
        offsets = span.positions - span.slots
        state = state.replace(sequence_start=jnp.asarray(span.segment_starts[:, -1]), position_offset=offsets[:, -1])
    if span.sight and span.sight.lags is not None:
        state = state.replace(rope_lags=_with_lags(state.rope_lags, span, state.capacity))
    return state.replace(position=position, blocks=with_caches(updates, caches))


@functools.partial(jax.jit, static_argnums=2)
def _with_lags(lags: Array | None, span: Any, capacity: int) -> Array:
    lags = jnp.zeros((len(span.tokens), capacity), jnp.int32) if lags is None else lags
    return append_rows(lags[:, None], span.sight.lags[:, None], span)[:, 0]


def grown(state: State, capacity: int) -> State:
    if state.rope_lags is not None:
        state = state.replace(rope_lags=pad_time(state.rope_lags, capacity))
    return state.replace(
        blocks=with_caches(state.blocks, _extend(caches_of(state.blocks), capacity)), capacity=capacity
    )


def caches_of(blocks: Any) -> Any:
    return _each_block(lambda block: block.cache, blocks)


def with_caches(blocks: Any, caches: Any) -> Any:
    return _each_block(lambda block, cache: block.replace(cache=cache), blocks, caches)


def without_caches(blocks: Any) -> Any:
    return _each_block(lambda block: block.replace(cache=None), blocks)


def _each_block(function: Callable[..., Any], blocks: Any, *others: Any) -> Any:
    return jax.tree.map(function, blocks, *others, is_leaf=lambda node: isinstance(node, BlockState))


def _stacked(stretches: tuple, blocks: Any) -> Stacked:
    return Stacked.of(
        stretches, lambda layers: jax.tree.map(lambda *each: jnp.stack(each), *(blocks[at] for at in layers))
    )


def _append(mesh: Mesh | Split | None, caches: Any, call: Any) -> tuple[Any, Array]:
    def append(_: None, own: Any) -> tuple[Any, Array]:
        caches, (rows, span, stream) = own
        # Inside a caller's jit, XLA writes in place only if it can see that the writes follow the reads. So they are
        # made to depend on the last stream, by adding a zero that it cannot fold.
        zero = ((stream[:, 0, 0] > 0) & (stream[:, 0, 0] < 0)).astype(jnp.int32)
        write = functools.partial(append_rows, span=span.replace(start=span.start + zero))
        return jax.tree.map(write, caches, rows), span.start + span.lengths

    return by_rows(mesh, append, None, (caches, call))


_append_to_copy = compiled(_append, "mesh")
_append_in_place = compiled(_append, "mesh", donated="caches")


@functools.partial(jax.jit, static_argnums=1)
def _extend(caches: Any, capacity: int) -> Any:
    def extend(rows: Array) -> Array:
        return jnp.pad(rows, [(0, 0)] * (rows.ndim - 2) + [(0, capacity - rows.shape[-2]), (0, 0)])

    return jax.tree.map(extend, caches)
