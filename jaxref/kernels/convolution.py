"""The short causal convolution of recurrent layers."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, Shaped


def causal_convolution(
    x: Float[Array, "batch time channels"],
    taps: Float[Array, "channels taps"],
    ring: Float[Array, "batch reach channels"],
    lengths: Int[Array, " batch"],
    dilation: int = 1,
    depths: Int[Array, "batch time"] | None = None,
) -> tuple[Float[Array, "batch time channels"], Float[Array, "batch reach channels"]]:
    """Each channel on its own; the last tap reads the current token. `ring` holds the inputs before `x`.

    In a packed row, a token reads no further back than its entry of `depths`.
    """
    history, time = jnp.concatenate([ring, x], axis=1), x.shape[1]

    def read_from(first: int) -> Array:
        inputs = history[:, first : first + time]
        return inputs if depths is None else jnp.where(depths[..., None] >= ring.shape[1] - first, inputs, 0)

    first, *rest = (read_from(tap * dilation) * weight for tap, weight in enumerate(taps.astype(x.dtype).T))
    return sum(rest, first), latest(history, lengths, ring.shape[1])


def latest(history: Shaped[Array, "batch reach+time *rest"], lengths: Int[Array, " batch"], reach: int) -> Array:
    """The last `reach` entries of each row that come before its padding."""
    index = lengths[:, None] + jnp.arange(reach, dtype=jnp.int32)
    return history.at[jnp.arange(len(history), dtype=jnp.int32)[:, None], index].get(mode="clip")
