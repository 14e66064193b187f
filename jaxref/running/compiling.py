"""`jax.jit` as the executor uses it, with the settings that XLA's backends need to be fast."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.core import Tracer

from jaxref.errors import InputError
from jaxref.running.allocator import reuse_freed_memory
from jaxref.running.arriving import Arriving, arrived, outlined

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

CPU_OPTIONS: dict[str, Any] = {
    # The default schedule widens all of a block's weights first, and holds them together.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # The older emitters compile a block in half the time.
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_prefer_vector_width": 512,
}
# Triton takes minutes to compile one float32 product at the highest precision. cuBLAS has them ready.
GPU_OPTIONS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}
# Further options, for some programs. A GPU replays a program as a graph, which costs more than it saves where many
# buffers are new at each call. And it adds to one row from many threads, in an order that differs between runs.
NO_GRAPHS = (("xla_gpu_enable_command_buffer", ""),)
IN_FIXED_ORDER = (("xla_gpu_exclude_nondeterministic_ops", True), ("xla_gpu_enable_scatter_determinism_expander", True))
# A CPU's library of kernels is slow at many small sums, so it is left only the matrix products.
PRODUCTS_ONLY = (("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"),)


def compiled(
    function: Callable[Parameters, Result],
    *static: str,
    donated: str | None = None,
    gpu_options: tuple = (),
    cpu_options: tuple = (),
) -> Callable[Parameters, Result]:
    """Only an outermost jit can take compiler options, so inside a caller's transformation this is a plain jit.

    That is told by a tracer among the arguments: one of them must come from earlier JAX work, as the stream does.
    If some are still `Arriving`, the program is compiled meanwhile.
    """
    nested = jax.jit(function, static_argnames=static)

    @functools.cache
    def outermost() -> Any:
        if jax.default_backend() == "cpu":
            reuse_freed_memory()
        return jax.jit(
            function,
            static_argnames=static,
            donate_argnames=donated,
            compiler_options=_known_options(gpu_options, cpu_options),
        )

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        kinds = set(map(type, jax.tree.leaves((args, kwargs))))
        traced = any(issubclass(kind, Tracer) for kind in kinds)
        if Arriving in kinds:
            if not traced:
                outermost().lower(*outlined(args), **outlined(kwargs)).compile()
            args, kwargs = arrived((args, kwargs))
        return (nested if traced else outermost())(*args, **kwargs)

    return call


def compiled_with(
    *static: str, **options: Any
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """`compiled` as a decorator, with the names of the static arguments."""
    return lambda function: compiled(function, *static, **options)


@functools.cache
def _known_options(gpu_options: tuple = (), cpu_options: tuple = ()) -> dict[str, Any]:
    """XLA's options come and go between versions."""
    probe = jax.jit(lambda x: x).lower(np.int32(0))

    def known(options: dict[str, Any]) -> bool:
        try:
            probe.compile(options)
        except jax.errors.JaxRuntimeError:
            return False
        return True

    options = {"cpu": CPU_OPTIONS | dict(cpu_options), "gpu": GPU_OPTIONS | dict(gpu_options)}.get(
        jax.default_backend(), {}
    )
    return options if known(options) else {key: value for key, value in options.items() if known({key: value})}


def host_device(work: str) -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise InputError(f"{work} on the host: add cpu to JAX_PLATFORMS") from None
