"""Where a Pallas kernel stands in for a form in plain JAX."""

import functools
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxref.kernels.pulling_back import linear_map

Result = TypeVar("Result")

# Their float64 matrix instructions, and their shared memory, are what the kernels' tiles need.
GPU_GENERATIONS = ("9", "10")


@functools.cache
def device_has_kernels() -> bool:
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return capability.partition(".")[0] in GPU_GENERATIONS and has_triton()


def has_triton() -> bool:
    """From JAX 0.12.2 on, Pallas has no Triton backend, so a kernel can only be interpreted."""
    return bool(find_spec("jax._src.pallas.triton"))


def triton_settings(warps: int, stages: int) -> Any:
    if not has_triton():
        return None
    return import_module("jax.experimental.pallas.triton").CompilerParams(num_warps=warps, num_stages=stages)


def result_like(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    """Under a `shard_map`, Pallas asks along which axes a result varies. In jaxref's own types, nothing does."""
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.sharding.ManualAxisType())


def on_gpu(fused: Callable[..., Result], general: Callable[..., Result], operands: Any, *integers: Any) -> Result:
    """`fused(operands, *integers)` where the program runs on a GPU. Derivatives are always those of `general`."""

    @jax.custom_jvp
    def either(*arguments: Any) -> Result:
        return jax.lax.platform_dependent(*arguments, cuda=fused, default=general)

    @either.defjvp
    def as_general(primals: Any, tangents: Any) -> tuple[Result, Result]:
        return jax.jvp(lambda operands: general(operands, *primals[1:]), primals[:1], tangents[:1])

    return either(operands, *integers)


def on_gpu_both_ways(
    fused: Callable[..., Array],
    passes: tuple[Callable[..., Any], Callable[..., Any]],
    general: Callable[..., Array],
    operands: Any,
    *integers: Any,
) -> Array:
    """As `on_gpu`, but a gradient is fused too. Every other derivative is that of `general`.

    The first of the `passes` gives the result, and then whatever else the second needs. That one takes the operands,
    all that the first gave, the result's gradient and the integers.
    """
    keeping, backward = jax.jit(passes[0]), passes[1]  # with jit, it is traced once

    def forward(*arguments: Any) -> Any:
        shapes, structure = jax.tree.flatten(jax.eval_shape(keeping, *arguments))

        def with_blanks(*arguments: Any) -> Any:
            blanks = (jnp.full_like(each, jnp.nan) for each in shapes[1:])  # which `general_backward` does not read
            return jax.tree.unflatten(structure, [general(*arguments), *blanks])

        return on_gpu(keeping, with_blanks, *arguments)

    def push(kept: tuple, tangents: Any) -> Array:
        return jax.jvp(lambda operands: general(operands, *kept[2]), kept[:1], (tangents,))[1]

    def general_backward(arrays: tuple, *integers: Any) -> Any:
        return jax.vjp(lambda operands: general(operands, *integers), arrays[0])[1](arrays[2])[0]

    def pull(kept: tuple, gradient: Array) -> Any:
        arrays = *kept[:2], gradient
        return on_gpu(lambda arrays, *integers: backward(*arrays, *integers), general_backward, arrays, *kept[2])

    @jax.custom_jvp
    def either(*arguments: Any) -> Array:
        return on_gpu(fused, general, *arguments)

    @either.defjvp
    def with_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
        results = forward(*primals)
        return results[0], linear_map(push, pull, results[0], (primals[0], results, primals[1:]), tangents[0])

    return either(operands, *integers)
