"""What a model remembers between calls, as pytrees."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int

from jaxref.errors import InputError
from jaxref.precision import compute_dtype
from jaxref.spec import Attention, Block, GatedDelta, LatentAttention, Spec


class KVCache(struct.PyTreeNode):
    """One row a position. Rows at or past a sequence's position mean nothing, and are never read."""

    keys: Float[Array, "batch key_heads capacity key_dim"]
    values: Float[Array, "batch key_heads capacity value_dim"] | None = None  # latent attention has keys only
    index_keys: Float[Array, "batch 1 capacity index_dim"] | None = None


class DeltaState(struct.PyTreeNode):
    memory: Float[Array, "batch value_heads key_dim value_dim"]
    ring: Float[Array, "batch taps-1 channels"]  # the convolution's last inputs, oldest first


class NgramState(struct.PyTreeNode):
    tokens: Int[Array, "batch size-1"]
    ring: Float[Array, "batch reach channels"]


class BlockState(struct.PyTreeNode):
    cache: KVCache | None = None
    delta: DeltaState | None = None
    ngram: NgramState | None = None


class State(struct.PyTreeNode):
    """`position` counts the tokens that each row has read. `context` is the declared length of the run."""

    position: Int[Array, " batch"]
    blocks: tuple[BlockState, ...]
    capacity: int = struct.field(pytree_node=False)
    context: int = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)

    def __repr__(self) -> str:
        caches = sum(block.cache is not None for block in self.blocks)
        memories = sum(block.delta is not None for block in self.blocks)
        return (
            f"State(position={self.position}, capacity={self.capacity}, dtype={self.dtype}, "
            f"{caches} KV caches, {memories} delta memories)"
        )


def init_state(spec: Spec, batch: int = 1, capacity: int = 1024, *, dtype: Any = np.float64) -> State:
    """An empty state for `batch` rows of up to `capacity` tokens each. `forward` computes in the state's `dtype`."""
    batch, capacity, dtype = positive("batch", batch), positive("capacity", capacity), compute_dtype(dtype)
    blocks = tuple(init_block_state(block, spec.width, batch, capacity, dtype) for block in spec.blocks)
    return State(jnp.zeros(batch, jnp.int32), blocks, capacity, capacity, dtype)


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}")
    return int(value)


def init_block_state(block: Block, width: int, batch: int, capacity: int, dtype: np.dtype) -> BlockState:
    def zeros(*shape: int) -> Array:
        return jnp.zeros((batch, *shape), dtype)

    match mixer := block.mixer:
        case Attention():
            shape = (mixer.key_heads, capacity, mixer.head_dim)
            index_keys = zeros(1, capacity, mixer.indexer.head_dim) if mixer.indexer else None
            state = BlockState(cache=KVCache(zeros(*shape), zeros(*shape), index_keys))
        case LatentAttention():
            state = BlockState(cache=KVCache(zeros(1, capacity, mixer.key_width)))
        case GatedDelta():
            memory = zeros(mixer.value_heads, mixer.key_dim, mixer.value_dim)
            state = BlockState(delta=DeltaState(memory, zeros(mixer.taps - 1, mixer.channels)))
    if ngram := block.ngram:
        tokens = jnp.full((batch, ngram.size - 1), ngram.boundary_token, jnp.int32)
        channels = width * (block.hyper.streams if block.hyper else 1)
        state = state.replace(ngram=NgramState(tokens, zeros((ngram.taps - 1) * ngram.size, channels)))
    return state


class Span(struct.PyTreeNode):
    """The tokens of one call, and where they stand. Each row is `lengths` tokens, then padding."""

    tokens: Int[Array, "batch time"]
    start: Int[Array, " batch"]
    lengths: Int[Array, " batch"]

    @property
    def positions(self) -> Int[Array, "batch time"]:
        return self.start[:, None] + jnp.arange(self.tokens.shape[1], dtype=jnp.int32)

    @property
    def valid(self) -> Array:
        return jnp.arange(self.tokens.shape[1], dtype=jnp.int32) < self.lengths[:, None]


def append_rows(stored: Array, rows: Array, span: Span) -> Array:
    """Writes [batch, heads, time, dim] into a cache. Padding, and rows past the capacity, are dropped."""
    slots = jnp.where(span.valid, span.positions, stored.shape[2])
    # Heads are indexed too: given a slice between two indices, XLA transposes the whole cache, and back.
    sequences, heads = (jnp.arange(size, dtype=jnp.int32) for size in stored.shape[:2])
    return stored.at[sequences[:, None, None], heads[:, None], slots[:, None]].set(rows, mode="drop")


def check_state(spec: Spec, state: State) -> None:
    """A state of another model can have shapes that happen to work."""
    batch = state.position.shape[0] if state.position.ndim == 1 else 0
    found = [[leaf.shape for leaf in jax.tree.leaves(block)] for block in state.blocks]
    if found != state_shapes(spec, batch, state.capacity):
        raise InputError("the state does not fit this model: make it with init_state(model.spec, ...)")


@functools.lru_cache(maxsize=64)
def state_shapes(spec: Spec, batch: int, capacity: int) -> list[list[tuple[int, ...]]]:
    def shapes(block: Block) -> list[tuple[int, ...]]:
        abstract = jax.eval_shape(lambda: init_block_state(block, spec.width, batch, capacity, np.dtype(np.float32)))
        return [leaf.shape for leaf in jax.tree.leaves(abstract)]

    return [shapes(block) for block in spec.blocks]
