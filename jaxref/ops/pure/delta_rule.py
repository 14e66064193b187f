"""The gated delta rule, as the models compute it."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxref.kernels import delta_rule, recurrence
from jaxref.ops.operands import by_heads, operand, require

# The rule as written serves while all its memories together have no more elements than this.
MOST_PLAIN_ELEMENTS = 1 << 24


def gated_delta_rule(
    queries: Any, keys: Any, values: Any, log_decay: Any, beta: Any, memory: Any = None, *, dtype: Any = np.float64
) -> tuple[Float[Array, "batch time heads value_dim"], Float[Array, "batch heads key_dim value_dim"]]:
    """The pure form, which returns JAX arrays. The other arguments are those of `jaxref.ops.gated_delta_rule`.

    Args:
        dtype: What to compute in: float64, which needs x64 mode, or float32.
    """
    queries, keys, values = by_heads(queries, keys, values, dtype)
    require(queries.shape == keys.shape, "queries", queries, "keys", keys, "they have one shape")
    (batch, time, heads, value_dim), (_, _, key_heads, key_dim) = values.shape, keys.shape
    require(heads % key_heads == 0, "values", values, "keys", keys, "the key heads divide the value heads")
    log_decay, beta = operand("log_decay", log_decay, dtype), operand("beta", beta, dtype)
    by_head, layout = (batch, time, heads), "it is [batch, time, value heads]"
    fits = log_decay.shape in (by_head, (*by_head, key_dim))
    require(fits, "log_decay", log_decay, "values", values, f"{layout}, or [batch, time, value heads, key dim]")
    require(beta.shape == by_head, "beta", beta, "values", values, layout)
    shape = (batch, heads, key_dim, value_dim)
    memory = operand("memory", np.zeros(shape) if memory is None else memory, dtype)
    require(memory.shape == shape, "memory", memory, "keys", keys, f"it should be {shape}")
    queries, keys = (x.repeat(heads // key_heads, axis=2) for x in (queries, keys))
    return _delta_rule(delta_rule.DeltaInputs(queries, keys, values, log_decay, beta), memory)


@jax.jit
def _delta_rule(inputs: delta_rule.DeltaInputs, memory: Array) -> tuple[Array, Array]:
    if memory.size * inputs.beta.shape[1] <= MOST_PLAIN_ELEMENTS:
        return recurrence.by_token(inputs, memory)[:2]
    return inputs.by_chunk(memory)
