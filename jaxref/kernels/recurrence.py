"""What the recurrences share: the choice of a form, the loop over tokens, and the decays within a chunk."""

from collections.abc import Callable
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxref.kernels.precision import einsum
from jaxref.kernels.span import pad_time
from jaxref.kernels.tiles import round_up
from jaxref.kernels.watcher import Watcher

FORGETS_ALL = -1e6  # a log decay whose exponential is 0, and which a product with 0 does not make NaN

Memory = Float[Array, "batch heads key_dim value_dim"]


class Inputs(Protocol):
    """What the tokens bring to a recurrence, with its two forms."""

    @property
    def values(self) -> Array: ...

    @property
    def log_decay(self) -> Array: ...

    def step(self, memory: Memory) -> tuple[Memory, Array]: ...

    def by_chunk(self, memory: Memory) -> tuple[Array, Memory]: ...

    def _replace(self, *, log_decay: Array) -> Self: ...


def recall(inputs: Inputs, memory: Memory, at: Watcher) -> tuple[Array, Memory]:
    """What the queries read, and the last memory. Only the rule as written has the memory after each token."""
    if (depths := at.span.depths) is not None:
        restarts = jnp.expand_dims((depths == 0) & at.span.valid, range(2, inputs.log_decay.ndim))
        inputs = inputs._replace(log_decay=jnp.where(restarts, FORGETS_ALL, inputs.log_decay))
    if inputs.values.shape[1] > 1 and not at.watched("memory"):
        return inputs.by_chunk(memory)
    recalled, last, memories = by_token(inputs, memory, lambda memory, _: at.by_tile("memory", memory))
    if not at.whole.watched("memory"):
        return recalled, last

    def carried_on(before: Array, after: Array) -> Array:
        """An element that a hook changed takes its new value. The rest follow from the rule, and from such changes."""

        def store(memory: Memory, index: Array) -> Memory:
            old, new = before[:, index], after[:, index]
            # Where nothing changed, new - old is 0, but it carries the gradient with respect to the site.
            return jnp.where(
                (new != old) & at.span.valid[:, index, None, None, None],
                new,
                at.by_tile("memory", memory) + (new - old) * (new == old),
            )

        return by_token(inputs, memory, store)[2]

    memories = at.whole("memory", memories, carried_on=carried_on)
    return inputs.step(jnp.concatenate([memory[:, None], memories[:, :-1]], axis=1))[1], memories[:, -1]


def by_token(
    inputs: Inputs, memory: Memory, store: Callable[[Memory, Array], Memory] = lambda memory, _: memory
) -> tuple[Array, Memory, Float[Array, "batch time heads key_dim value_dim"]]:
    """The outputs, the last memory and every memory. Each goes through `store`, with its index, once it is read."""

    def advance(memory: Memory, own: tuple[Any, Array]) -> tuple[Memory, tuple[Array, Memory]]:
        memory, out = own[0].step(memory)
        return (stored := store(memory, own[1])), (out, stored)

    tokens = jax.tree.map(lambda x: x.swapaxes(0, 1), inputs), jnp.arange(inputs.values.shape[1], dtype=jnp.int32)
    last, results = lax.scan(advance, memory, tokens)
    return results[0].swapaxes(0, 1), last, results[1].swapaxes(0, 1)


def in_chunks(x: Float[Array, "batch time heads *dim"], size: int) -> Float[Array, "chunks batch heads size *dim"]:
    """The last chunk is filled with zeros, which leave a memory as it is."""
    x = pad_time(x, round_up(x.shape[1], size))
    return jnp.moveaxis(x.reshape(len(x), -1, size, *x.shape[2:]), (1, 2), (0, 3))


def from_chunks(x: Float[Array, "chunks batch heads size dim"], time: int) -> Float[Array, "batch time heads dim"]:
    _, batch, heads, _, dim = x.shape
    return jnp.moveaxis(x, (0, 3), (1, 2)).reshape(batch, -1, heads, dim)[:, :time]


def decays(log_decay: Float[Array, "... size"]) -> tuple[Float[Array, "... size size"], Float[Array, "... size"]]:
    """With G the running sum of the log decays: exp(G_i - G_j), or 0 where j > i; and exp(G_i)."""
    size = log_decay.shape[-1]
    # G_i - G_j is summed from its own terms. As a difference it would lose them all beside one huge term.
    terms = jnp.where(jnp.tri(size, dtype=bool), jnp.maximum(log_decay, FORGETS_ALL)[..., None, :], 0)
    between = einsum("...im,mj->...ij", terms, jnp.tri(size, k=-1, dtype=terms.dtype))
    return jnp.tril(jnp.exp(between)), jnp.exp(terms.sum(axis=-1))
