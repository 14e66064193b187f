"""The attention core and the gated delta rule, in NumPy float64."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxref.ops import pure
from jaxref.ops.operands import to_numpy
from jaxref.precision import in_x64


@in_x64
def attention(
    queries: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    *,
    scale: float | None = None,
    window: int | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
) -> NDArray[np.float64]:
    """Causal softmax(scale q kᵀ) v over [batch, time, heads, dim]. The queries stand at the last keys' positions."""
    return to_numpy(
        pure.attention(queries, keys, values, scale=scale, window=window, chunk=chunk, softcap=softcap, sinks=sinks)
    )


@in_x64
def gated_delta_rule(
    queries: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    log_decay: ArrayLike,
    beta: ArrayLike,
    memory: ArrayLike | None = None,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The outputs, [batch, time, heads, value dim], and the last memory, [batch, heads, key dim, value dim]."""
    out, last = pure.gated_delta_rule(queries, keys, values, log_decay, beta, memory)
    return to_numpy(out), to_numpy(last)
