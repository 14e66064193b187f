"""Prints what this machine can do at best, as JSON: float64 matrix products, and reading memory."""

import json
import timeit

import jax
import jax.numpy as jnp

from benchmarks.figures import this_machine

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    device = jax.local_devices()[0]
    on_cpu = device.platform == "cpu"
    square = jnp.ones((1536, 1536) if on_cpu else (8192, 8192))
    large = jnp.ones((1 << 14, 1 << (12 if on_cpu else 15)))

    def best(function: object, array: jax.Array) -> float:
        compiled = jax.jit(function)
        return min(timeit.repeat(lambda: compiled(array).block_until_ready(), number=1, repeat=8))

    result = {
        "platform": device.platform,
        "device": this_machine(),
        "memory": (device.memory_stats() or {}).get("bytes_limit", 0) / 0.75,  # of which JAX may take this share
        "jax": jax.__version__,
        "operations_per_second": 2 * len(square) ** 3 / best(lambda x: x @ x, square),
        "bytes_per_second": large.nbytes / best(lambda x: x.sum(axis=1), large),
    }
    print(json.dumps(result))
