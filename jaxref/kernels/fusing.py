"""Where a Pallas kernel stands in for a form in plain JAX."""

import functools
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar

import jax

Result = TypeVar("Result")

# Their float64 matrix instructions, and their shared memory, are what the kernels' tiles need.
GPU_GENERATIONS = ("9", "10")


@functools.cache
def device_has_kernels() -> bool:
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return capability.partition(".")[0] in GPU_GENERATIONS and has_triton()


def has_triton() -> bool:
    """JAX 0.12 has no Triton backend for Pallas, so there a kernel can only be interpreted."""
    return bool(find_spec("jax._src.pallas.triton"))


def triton_settings(warps: int, stages: int) -> Any:
    if not has_triton():
        return None
    return import_module("jax.experimental.pallas.triton").CompilerParams(num_warps=warps, num_stages=stages)


def on_gpu(fused: Callable[..., Result], general: Callable[..., Result], operands: Any, *integers: Any) -> Result:
    """`fused(operands, *integers)` where the program runs on a GPU. Derivatives are always those of `general`."""

    @jax.custom_jvp
    def either(*arguments: Any) -> Result:
        return jax.lax.platform_dependent(*arguments, cuda=fused, default=general)

    @either.defjvp
    def as_general(primals: Any, tangents: Any) -> tuple[Result, Result]:
        return jax.jvp(lambda operands: general(operands, *primals[1:]), primals[:1], tangents[:1])

    return either(operands, *integers)
