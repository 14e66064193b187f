"""Mamba-2's scan. For each token, with the memory S as [key dim, value dim]:

    S ← exp(g) S + k vᵀ        out = Sᵀq

In the paper's letters, q is C, k is B, v is Δx and g is ΔA. Neighbouring heads form a group, which shares its q and k.
A token with g = 0 and v = 0 leaves the memory as it is, which is how padding stays out.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxref.kernels.precision import einsum
from jaxref.kernels.recurrence import Memory, decays, from_chunks, in_chunks

CHUNK = 64


class ScanInputs(NamedTuple):
    queries: Float[Array, "batch time groups key_dim"]
    keys: Float[Array, "batch time groups key_dim"]
    values: Float[Array, "batch time heads value_dim"]
    log_decay: Float[Array, "batch time heads"]

    def step(self, memory: Memory) -> tuple[Memory, Array]:
        """The scan as written, for one token of each row."""
        query, key, value, log_decay = self
        query, key = (x.repeat(value.shape[-2] // x.shape[-2], axis=-2) for x in (query, key))
        memory = jnp.exp(log_decay)[..., None, None] * memory + key[..., None] * value[..., None, :]
        return memory, (memory * query[..., None]).sum(axis=-2)

    def by_chunk(self, memory: Memory) -> tuple[Array, Memory]:
        return by_chunk(self, memory)


def by_chunk(inputs: ScanInputs, memory: Memory) -> tuple[Array, Memory]:
    """The same scan as matrix products. Within a chunk, with G the running sum of g:

    out_i = exp(G_i) Sᵀq_i + Σ_{j≤i} exp(G_i - G_j) (q_i · k_j) v_j
    """
    (batch, time, heads, _), groups = inputs.values.shape, inputs.keys.shape[2]

    def grouped(x: Array) -> Float[Array, "batch groups members *rest"]:
        return x.reshape(batch, groups, heads // groups, *x.shape[2:])

    # The memories of a group lie side by side, so that one product reads them all, and one writes them.
    def advance(memory: Float[Array, "batch groups key_dim members dim"], chunk: ScanInputs) -> tuple[Array, Array]:
        queries, keys, values = chunk.queries, chunk.keys, grouped(chunk.values)
        decay, since_start = decays(grouped(chunk.log_decay))
        attention = einsum("bgik,bgjk->bgij", queries, keys)[:, :, None] * decay
        out = since_start[..., None] * einsum("bgik,bgkmv->bgmiv", queries, memory)
        out += einsum("bgmij,bgmjv->bgmiv", attention, values)
        written = einsum("bgjk,bgmjv->bgkmv", keys, values * decay[..., -1, :, None])
        return since_start[:, :, None, :, -1:] * memory + written, out.reshape(chunk.values.shape)

    chunks = jax.tree.map(lambda x: in_chunks(x, min(CHUNK, time)), inputs)
    last, out = lax.scan(advance, grouped(memory).swapaxes(2, 3), chunks)
    return from_chunks(out, time), last.swapaxes(2, 3).reshape(memory.shape)
