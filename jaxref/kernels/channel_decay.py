"""The delta rule in chunks, with a decay for each row of the memory. `DeltaInputs.step` is its plain form."""

import jax
from jax import Array, lax

from jaxref.kernels.precision import einsum
from jaxref.kernels.recurrence import Inputs, Memory, decays, from_chunks, in_chunks

# Each pair of a chunk's tokens has a decay for each channel, so a short chunk costs least. The usual way round that
# divides the keys by their decay, which overflows.
CHUNK = 16


def by_chunk(inputs: Inputs, memory: Memory) -> tuple[Array, Memory]:
    """Within a chunk, with G the running sum of g, and products of vectors taken by channel, the corrections u solve

    u_i + β_i Σ_{j<i} (k_i · exp(G_i - G_j) k_j) u_j = β_i (v_i - Sᵀ(exp(G_i) k_i)).
    """
    time = inputs.values.shape[1]
    memory, out = lax.scan(_advance, memory, jax.tree.map(lambda x: in_chunks(x, min(CHUNK, time)), inputs))
    return from_chunks(out, time), memory


@jax.checkpoint
def _advance(memory: Memory, chunk: tuple[Array, ...]) -> tuple[Memory, Array]:
    queries, keys, values, log_decay, beta = chunk
    decay, since_start = decays(log_decay.mT)
    faded = decay * keys.mT[..., None, :]  # [key dim, i, j]: key j as token i finds it
    overlap, attention = ((x.mT[..., None] * faded).sum(axis=-3) for x in (keys, queries))
    wanted = beta[..., None] * (values - einsum("...ki,...kv->...iv", since_start * keys.mT, memory))
    overlap *= beta[..., None]
    corrections = lax.linalg.triangular_solve(overlap, wanted, left_side=True, lower=True, unit_diagonal=True)
    out = einsum("...ki,...kv->...iv", since_start * queries.mT, memory)
    out += einsum("...ij,...jv->...iv", attention, corrections)
    return since_start[..., -1:] * memory + einsum("...kj,...jv->...kv", faded[..., -1, :], corrections), out
