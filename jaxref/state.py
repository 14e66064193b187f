"""What a model remembers between calls, as pytrees."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.core import Tracer
from jaxtyping import Int

from jaxref.boundary.display import as_html
from jaxref.boundary.tokens import positive
from jaxref.errors import CapacityError, InputError, UnsupportedError
from jaxref.kernels.precision import compute_dtype
from jaxref.kernels.span import Span
from jaxref.layers.block import BlockState
from jaxref.spec import Spec


class State(struct.PyTreeNode):
    """What a model remembers between calls of `forward`. It is a pytree: edit it with `replace`.

    Attributes:
        position: [batch]: how many tokens each row has read.
        blocks: Each layer's `cache`, `delta`, `ngram` and `others`. Keys and values are
            [batch, key heads, capacity, dim]. A memory is [batch, value heads, key dim, value dim], the transpose of
            what `Reference.memory` gives.
        capacity: How many tokens a row can hold.
        context: The declared length of the run. It is None for a model with LongRope if none was declared.
        dtype: What `forward` computes in.
        first_call: Where `context` is None, the length of each row's first call, which stands for it: [batch].
        sequence_start: After a call with `position_ids`, how many tokens came before each row's last sequence: [batch].
        position_offset: After such a call, the next token's position id less `position`: [batch].
        rope_lags: After an image that rope sees as a grid, how far positions lag after each token: [batch, capacity].
    """

    position: Int[Array, " batch"]
    blocks: Sequence[BlockState]
    capacity: int = struct.field(pytree_node=False)
    context: int | None = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)
    first_call: Int[Array, " batch"] | None = None
    sequence_start: Int[Array, " batch"] | None = None
    position_offset: Int[Array, " batch"] | None = None
    rope_lags: Int[Array, "batch capacity"] | None = None

    def _repr_html_(self) -> str:
        return as_html(vars(self))

    def __repr__(self) -> str:
        caches = sum(block.cache is not None for block in self.blocks)
        memories = sum(block.delta is not None for block in self.blocks)
        others = Counter(name for block in self.blocks for name in block.others)
        more = "".join(f", {count} {name} states" for name, count in others.items())
        return (
            f"State(position={self.position}, capacity={self.capacity}, dtype={self.dtype}, "
            f"{caches} KV caches, {memories} delta memories{more})"
        )


def init_state(
    spec: Spec, batch: int = 1, capacity: int | None = None, *, dtype: Any = np.float64, context: int | None = None
) -> State:
    context = None if context is None else positive("context", context)
    capacity = context if capacity is None else positive("capacity", capacity)
    batch, dtype = positive("batch", batch), compute_dtype(dtype)
    context, capacity = context or capacity, capacity or 1024
    blocks = tuple(block.init_state(spec.width, batch, capacity, dtype) for block in spec.blocks)
    state = State(jnp.zeros(batch, jnp.int32), blocks, capacity, context or capacity, dtype)
    undeclared = context is None and spec.short_context is not None
    return state.replace(context=None, first_call=jnp.zeros(batch, jnp.int32)) if undeclared else state


def after_images(state: State | None, span: Span) -> Span:
    """The next tokens, with the positions that the state's images leave them."""
    return span if state is None or state.rope_lags is None else span.set_back(state.rope_lags)


def undeclared_room(spec: Spec, first_call: int) -> int | None:
    """How many tokens a run can read if its first call chose LongRope's short factors. None if there is no limit."""
    return spec.short_context if first_call <= (spec.short_context or 0) else None


def require_positions(spec: Spec, end: int) -> None:
    if spec.learned_positions is not None and end > spec.learned_positions:
        raise CapacityError(
            f"this model has learned {spec.learned_positions} positions, so it cannot read {end} tokens"
        )
    if spec.limit and end > spec.limit.tokens:
        raise UnsupportedError(
            f"past {spec.limit.tokens} tokens, this model's {spec.limit.key} takes effect, and jaxref does not compute "
            f"it. To read {end} tokens as if it were not there, leave it out with --ignore-key {spec.limit.key}"
        )


def require_text_tokens(spec: Spec, span: Span) -> None:
    if (count := spec.ends.text_tokens) is None or isinstance(span.tokens, Tracer) or span.known_end is None:
        return
    tokens = np.asarray(span.tokens)[np.asarray(span.valid)]
    if (others := tokens[tokens >= count]).size:
        raise UnsupportedError(
            f"the token {others[0]} is embedded by the model's image or audio part, which is not computed"
        )


def require_room(spec: Spec, declared: int | None, first_call: int, end: int, declaring: str) -> None:
    """`declaring` shows how the caller could declare a context, with {} for its length."""
    require_positions(spec, end)
    if declared is not None and end > declared:
        raise CapacityError(f"the cache is full: {end} tokens exceed the declared context of {declared}")
    if declared is None and end > (room := undeclared_room(spec, first_call) or end):
        raise CapacityError(
            f"this run began with LongRope's short factors, which hold for {room} tokens. "
            f"To reach {end}, declare a context from the start, as in {declaring.format(end)}"
        )


def check_state(spec: Spec, state: State) -> None:
    """A state of another model can have shapes that happen to work."""
    batch = state.position.shape[0] if state.position.ndim == 1 else 0
    found = [[leaf.shape for leaf in jax.tree.leaves(block)] for block in state.blocks]
    if found != state_shapes(spec, batch, state.capacity):
        raise InputError("the state does not fit this model: make it with init_state(model.spec, ...)")


@functools.lru_cache(maxsize=64)
def state_shapes(spec: Spec, batch: int, capacity: int) -> list[list[tuple[int, ...]]]:
    sizes = spec.width, batch, capacity, np.dtype(np.float32)
    states = {block: jax.eval_shape(functools.partial(block.init_state, *sizes)) for block in set(spec.blocks)}
    return [[leaf.shape for leaf in jax.tree.leaves(states[block])] for block in spec.blocks]
