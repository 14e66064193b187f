"""The sound ways to compute a recurrence. They give the same values in float64, and round differently in a kernel.

`check_function` traces a formula once in each `ALGORITHM`, and puts a kernel's errors into that order of work.
"""

import functools
from enum import Enum, auto

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxref.kernels import recurrence
from jaxref.kernels.delta_rule import DeltaInputs
from jaxref.kernels.precision import einsum
from jaxref.kernels.recurrence import Memory, from_chunks, in_chunks
from jaxref.kernels.state_space import ScanInputs


class Algorithm(Enum):
    BY_TOKEN = auto()
    BY_CHUNK = auto()


ALGORITHM = jax.make_user_context(None)  # unlike a context variable, it is part of the key of `jit`'s cache
SPELLED_OUT = "as_chunked_kernels"  # the name of the jitted function whose order of work is a kernel's own
STORED = "jaxref_stored"  # the name of a value that one kernel writes out for the next

MOST_PLAIN_ELEMENTS = 1 << 24  # the rule as written serves while all its memories together have no more than this
# The longest in use: flash-linear-attention's and mamba_ssm's. The sums of a shorter chunk lose less.
DELTA_CHUNK, SCAN_CHUNK = 64, 256
LEAST_LOG_DECAY = -1000.0  # a lower one restarts the memory, which no sound kernel does through a running sum


@jax.jit
def recur(inputs: DeltaInputs | ScanInputs, memory: Memory) -> tuple[Array, Memory]:
    """The outputs and the last memory. Outside a check, the size decides between the models' two forms."""
    if ALGORITHM.value is Algorithm.BY_CHUNK:
        return as_chunked_kernels(inputs, memory)
    if _is_small(inputs, memory):
        return recurrence.by_token(inputs, memory)[:2]
    return _by_token_in_blocks(inputs, memory) if ALGORITHM.value is Algorithm.BY_TOKEN else inputs.by_chunk(memory)


def _is_small(inputs: DeltaInputs | ScanInputs, memory: Memory) -> bool:
    return memory.size * inputs.values.shape[1] <= MOST_PLAIN_ELEMENTS


def _by_token_in_blocks(inputs: DeltaInputs | ScanInputs, memory: Memory) -> tuple[Array, Memory]:
    """A backward pass then holds the memories of only one block at a time."""

    @jax.checkpoint
    def advance(memory: Memory, block: DeltaInputs | ScanInputs) -> tuple[Memory, Array]:
        out, memory, _ = recurrence.by_token(jax.tree.map(lambda x: x.swapaxes(1, 2), block), memory)
        return memory, out.swapaxes(1, 2)

    # Padding would count as tokens, each with its errors.
    size = min(DELTA_CHUNK, time := inputs.values.shape[1])
    whole = time - time % size
    memory, out = lax.scan(advance, memory, jax.tree.map(lambda x: in_chunks(x[:, :whole], size), inputs))
    rest, memory, _ = recurrence.by_token(jax.tree.map(lambda x: x[:, whole:], inputs), memory)
    return jnp.concatenate([from_chunks(out, whole), rest], axis=1), memory


@jax.jit
def as_chunked_kernels(inputs: DeltaInputs | ScanInputs, memory: Memory) -> tuple[Array, Memory]:
    """The order of work of the libraries' kernels, in which all is float32 but what a product reads and what is stored.

    The models' chunked forms avoid these kernels' cancellations, and so would not show their errors.
    """
    time, heads = inputs.values.shape[1:3]
    queries, keys = (x.repeat(heads // x.shape[2], axis=2) for x in (inputs.queries, inputs.keys))
    log_decay = inputs.log_decay.reshape(*inputs.values.shape[:3], -1)
    operands = [queries, keys, inputs.values, log_decay]
    if isinstance(inputs, DeltaInputs):
        advance, size, operands = _delta_chunk, DELTA_CHUNK, [*operands, inputs.beta[..., None]]
    else:
        advance, size = _scan_chunk, SCAN_CHUNK
    step = advance if _is_small(inputs, memory) else jax.checkpoint(advance)
    memory, out = lax.scan(step, memory, [in_chunks(x, min(size, time)) for x in operands])
    return _stored(from_chunks(out, time)), memory


def _scan_chunk(memory: Memory, chunk: list[Array]) -> tuple[Memory, Array]:
    queries, keys, values, log_decay = chunk
    return _read_and_write(memory, queries, keys, values, _running_sum(log_decay))


def _delta_chunk(memory: Memory, chunk: list[Array]) -> tuple[Memory, Array]:
    """With T = (I + the keys' overlap below the diagonal)⁻¹, the corrections are T β v - (T β exp(G) k) S.

    The running sum G of the log decays scales what reads the memory by exp(G), and what writes it by exp(-G). So its
    gradient is taken as q dq - k dk, and summed back from the chunk's end, where most of it cancels.
    """
    queries, keys, values, log_decay, beta = chunk
    running, fixed = jnp.cumsum(log_decay, axis=-2), lax.stop_gradient(_running_sum(log_decay))
    queries, reading, writing = _tilted(queries, running), _tilted(beta * keys, running), _tilted(keys, -running)
    overlap = _scores(reading, writing, fixed)
    identity = jnp.broadcast_to(jnp.eye(overlap.shape[-1], dtype=overlap.dtype), overlap.shape)
    inverse = lax.linalg.triangular_solve(overlap, identity, left_side=True, lower=True, unit_diagonal=True)
    times = functools.partial(einsum, "...ij,...jd->...id")
    wanted, found = (_stored(times(jnp.tril(inverse), x)) for x in (beta * values, reading * jnp.exp(fixed)))
    memory, out = _read_and_write(memory, queries, writing, _stored(wanted - times(found, memory)), fixed)
    return _tilted(memory, running[..., -1, :, None]), out


def _read_and_write(memory: Memory, queries: Array, keys: Array, values: Array, running: Array) -> tuple[Memory, Array]:
    out = einsum("...ik,...kv->...iv", queries * jnp.exp(running), memory)
    out += einsum("...ij,...jv->...iv", _scores(queries, keys, running), _stored(values))
    last = running[..., -1:, :]
    return jnp.exp(last).mT * memory + einsum("...jk,...jv->...kv", keys * jnp.exp(last - running), values), out


def _running_sum(log_decay: Array) -> Array:
    return jnp.cumsum(jnp.maximum(log_decay, LEAST_LOG_DECAY), axis=-2)


def _scores(reading: Array, writing: Array, running: Array) -> Array:
    """Σ over channels of reading_i exp(G_i - G_j) writing_j, where j ≤ i. G has one channel, or all."""
    earlier = jnp.tri(running.shape[-2], dtype=bool)[..., None]
    decay = jnp.exp(jnp.where(earlier, running[..., :, None, :] - running[..., None, :, :], -jnp.inf))
    if running.shape[-1] == 1:
        return einsum("...ik,...jk->...ij", reading, writing) * decay[..., 0]
    # Kernels share each channel's decay between the two operands, so that both are rounded. Any share shows as much.
    return einsum("...ik,...ijk->...ij", reading / jnp.e, decay * (jnp.e * writing[..., None, :, :]))


@jax.custom_jvp
def _tilted(x: Array, exponent: Array) -> Array:
    """x itself, with the derivative of x exp(exponent) about the exponent's present value."""
    return x


_tilted.defjvp(lambda primals, tangents: (primals[0], tangents[0] + primals[0] * tangents[1]))


@jax.custom_vjp
def _stored(x: Array) -> Array:
    """Marks x, and its gradient."""
    return checkpoint_name(x, STORED)


_stored.defvjp(lambda x: (_stored(x), None), lambda _, grad: (_stored(grad),))
