"""The gated delta rule, as the models compute it."""

from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxref.kernels import delta_rule
from jaxref.ops.operands import by_heads, operand, require
from jaxref.ops.pure.algorithms import recur


def gated_delta_rule(
    queries: Any, keys: Any, values: Any, log_decay: Any, beta: Any, memory: Any = None, *, dtype: Any = np.float64
) -> tuple[Float[Array, "batch time heads value_dim"], Float[Array, "batch heads key_dim value_dim"]]:
    """The gated delta rule. Queries and keys are used as given, neither normed nor scaled. For each token:

        S ← exp(log_decay) S        S ← S + k (beta (v - Sᵀk))ᵀ        out = Sᵀq

    Args:
        queries: [batch, time, key heads, key dim].
        keys: [batch, time, key heads, key dim].
        values: [batch, time, heads, value dim]. Neighbouring heads share a key head.
        log_decay: [batch, time, heads], or [batch, time, heads, key dim] to decay each row of the memory apart.
        beta: [batch, time, heads]: how strongly each token writes.
        memory: S before the first token, [batch, heads, key dim, value dim]. The default is zeros.
        dtype: Only in `jaxref.ops.pure`: float64, which needs x64 mode, or float32.

    Returns:
        The outputs, [batch, time, heads, value dim], and the last memory.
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
    return recur(delta_rule.DeltaInputs(queries, keys, values, log_decay, beta), memory)
