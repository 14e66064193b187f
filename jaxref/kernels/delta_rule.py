"""The gated delta rule. For each token, with the memory S as [key dim, value dim]:

    S ← exp(g) S        S ← S + k (β (v - Sᵀk))ᵀ        out = Sᵀq

A token with g = 0 and β = 0 leaves the memory as it is, which is how padding stays out.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxref.kernels import fused_scan
from jaxref.kernels.fusing import on_gpu
from jaxref.kernels.precision import HIGHEST, einsum, matmul, solve_unit_lower
from jaxref.kernels.recurrence import Memory, decays, from_chunks, in_chunks

CHUNK = 64
# Where each channel has a decay, each pair of a chunk's tokens has them all, so a short chunk costs least. The usual
# way round that divides the keys by their decay, which overflows.
CHANNEL_CHUNK = 16


class DeltaInputs(NamedTuple):
    queries: Float[Array, "batch time heads key_dim"]
    keys: Float[Array, "batch time heads key_dim"]
    values: Float[Array, "batch time heads value_dim"]
    log_decay: Float[Array, "batch time heads *key_dim"]  # with one for each channel, see `by_channel`
    beta: Float[Array, "batch time heads"]

    def step(self, memory: Memory) -> tuple[Memory, Array]:
        """The rule as written, for one token of each row."""
        query, key, value, log_decay, beta = self
        memory = memory * jnp.exp(log_decay).reshape(*beta.shape, -1, 1)
        correction = beta[..., None] * (value - (memory * key[..., None]).sum(axis=-2))
        memory = memory + key[..., None] * correction[..., None, :]
        return memory, (memory * query[..., None]).sum(axis=-2)

    def by_chunk(self, memory: Memory) -> tuple[Array, Memory]:
        return (by_channel if self.log_decay.ndim > self.beta.ndim else by_chunk)(self, memory)


class Chunk(NamedTuple):
    """All that a chunk's step needs and that does not depend on the memory."""

    queries: Float[Array, "... size key_dim"]
    keys: Float[Array, "... size key_dim"]
    values: Float[Array, "... size value_dim"]
    since_start: Float[Array, "... size 1"]  # the decay up to each token
    until_end: Float[Array, "... size 1"]  # and after it
    fade: Float[Array, "... 1 1"]  # and over the whole chunk
    solve: Float[Array, "... size size"]
    attention: Float[Array, "... size size"]


def chunk_step(memory: Memory, chunk: Chunk, times: Callable[[Array, Array], Array] = matmul) -> tuple[Memory, Array]:
    corrections = times(chunk.solve, chunk.values - chunk.since_start * times(chunk.keys, memory))
    out = chunk.since_start * times(chunk.queries, memory) + times(chunk.attention, corrections)
    return memory * chunk.fade + times(chunk.keys.mT, corrections * chunk.until_end), out


def by_chunk(inputs: DeltaInputs, memory: Memory) -> tuple[Array, Memory]:
    """The same rule as matrix products. Within a chunk, with G the running sum of g, the corrections u solve

    u_i + β_i Σ_{j<i} exp(G_i - G_j) (k_i · k_j) u_j = β_i (v_i - exp(G_i) Sᵀk_i).
    """
    time = inputs.values.shape[1]
    size = fused_scan.CHUNK if (fused := fused_scan.handles(memory, time)) else min(CHUNK, time)
    queries, keys, values, log_decay, beta = (in_chunks(x, size) for x in inputs)
    decay, since_start = decays(log_decay)
    since_start, until_end = since_start[..., None], decay[..., -1, :, None]
    overlap = einsum("...id,...jd->...ij", keys, keys) * decay * beta[..., None]
    # A triangular solve is stable. The power series of the inverse cancels catastrophically when keys repeat.
    identity = jnp.broadcast_to(jnp.eye(size, dtype=overlap.dtype), overlap.shape)
    inverse = solve_unit_lower(overlap, identity)
    attention = einsum("...id,...jd->...ij", queries, keys) * decay

    solve, fade = inverse * beta[..., None, :], since_start[..., -1:, :]
    operands = memory, Chunk(queries, keys, values, since_start, until_end, fade, solve, attention)
    if fused:
        in_kernel = functools.partial(chunk_step, times=functools.partial(jnp.matmul, precision=HIGHEST))
        memory, out = on_gpu(
            lambda both: fused_scan.scan(in_kernel, *both), lambda both: lax.scan(chunk_step, *both), operands
        )
    else:
        memory, out = lax.scan(chunk_step, *operands)
    return from_chunks(out, time), memory


def by_channel(inputs: DeltaInputs, memory: Memory) -> tuple[Array, Memory]:
    """As `by_chunk`, with a decay for each row of the memory. With products taken by channel, u solves

    u_i + β_i Σ_{j<i} (k_i · exp(G_i - G_j) k_j) u_j = β_i (v_i - Sᵀ(exp(G_i) k_i)).
    """
    time = inputs.values.shape[1]
    memory, out = lax.scan(
        _advance_by_channel, memory, jax.tree.map(lambda x: in_chunks(x, min(CHANNEL_CHUNK, time)), inputs)
    )
    return from_chunks(out, time), memory


@jax.checkpoint
def _advance_by_channel(memory: Memory, chunk: DeltaInputs) -> tuple[Memory, Array]:
    queries, keys, values, log_decay, beta = chunk
    decay, since_start = decays(log_decay.mT)
    faded = decay * keys.mT[..., None, :]  # [key dim, i, j]: key j as token i finds it
    overlap, attention = ((x.mT[..., None] * faded).sum(axis=-3) for x in (keys, queries))
    wanted = beta[..., None] * (values - einsum("...ki,...kv->...iv", since_start * keys.mT, memory))
    overlap *= beta[..., None]
    corrections = solve_unit_lower(overlap, wanted)
    out = einsum("...ki,...kv->...iv", since_start * queries.mT, memory)
    out += einsum("...ij,...jv->...iv", attention, corrections)
    return since_start[..., -1:] * memory + einsum("...kj,...jv->...kv", faded[..., -1, :], corrections), out
