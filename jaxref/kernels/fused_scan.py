"""The delta rule's scan over chunks as one Pallas kernel, whose memory never leaves the GPU's registers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxref.kernels.fusing import device_has_kernels, result_like, triton_settings

SIDES = (16, 32, 64, 128)  # that Triton multiplies, and its shared memory holds
CHUNK, COLUMNS, WARPS = 32, 16, 4  # with more, the registers overflow


def handles(memory: Array, time: int) -> bool:
    return memory.dtype == jnp.float64 and {*memory.shape[2:]} <= {*SIDES} and time >= CHUNK and device_has_kernels()


def scan(step: Callable[..., Any], memory: Array, chunks: Any, *, interpret: bool = False) -> tuple[Array, Array]:
    """As `lax.scan(step, memory, chunks)`. A column of the memory depends only on that of `chunks.values`."""
    from jax.experimental import pallas  # slow to import

    (batch, heads, key_dim, value_dim), count = memory.shape, len(chunks.values)

    def kernel(first: Any, chunks: Any, last: Any, out: Any) -> None:
        def advance(index: Array, memory: Array) -> Array:
            memory, out[index] = step(memory, jax.tree.map(lambda each: each[index], chunks))
            return memory

        last[...] = lax.fori_loop(jnp.int32(0), jnp.int32(count), advance, first[...])

    def of_head(x: Array, width: int | None = None) -> Any:
        shape = count, None, None, x.shape[3], width or x.shape[4]
        return pallas.BlockSpec(shape, lambda tile, head, row: (0, row, head, 0, tile if width else 0))

    memories = pallas.BlockSpec((None, None, key_dim, COLUMNS), lambda tile, head, row: (row, head, 0, tile))
    values, like = of_head(chunks.values, COLUMNS), functools.partial(result_like, dtype=memory.dtype)
    return pallas.pallas_call(
        kernel,
        (like(memory.shape), like(chunks.values.shape)),
        grid=(value_dim // COLUMNS, heads, batch),
        in_specs=[memories, jax.tree.map(of_head, chunks)._replace(values=values)],
        out_specs=(memories, values),
        compiler_params=triton_settings(WARPS, stages=1),
        interpret=interpret,
        name="delta_rule",
    )(memory, chunks)
