"""The cores of attention and of the recurrent layers, in NumPy float64."""

from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxref.kernels.precision import in_x64
from jaxref.ops import pure
from jaxref.ops.operands import to_numpy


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
    causal: bool = True,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    key_lengths: ArrayLike | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention: softmax(softcap(scale q kᵀ) + bias) v.

    The queries stand at the last `time` of the keys' positions. A query that sees no key gives zeros.

    Args:
        queries: [batch, time, heads, dim].
        keys: [batch, length, key heads, dim]. Query head h reads key head h // (heads / key heads).
        values: [batch, length, key heads, value dim].
        scale: What multiplies the scores. The default is 1 / √dim.
        window: A query sees only keys that are fewer than this many positions away.
        chunk: A query sees only the keys of its own chunk of this many positions.
        softcap: A score s becomes softcap tanh(s / softcap).
        sinks: [heads]: one more score for each head, which joins the softmax and has no value.
        causal: A query sees no later key.
        mask: Booleans, true where a query may see a key. They broadcast to [batch, heads, time, length].
        bias: Numbers to add to the scores, which broadcast likewise.
        lengths: The lengths of sequences that are packed along the time axis, which is `np.diff(cu_seqlens)`.
        key_lengths: The lengths of their keys, if those differ.
        return_lse: Also give the natural log-sum-exp of each query's scores and sink.

    Returns:
        The output, [batch, time, heads, value dim]. With `return_lse`, a pair of that and [batch, heads, time].
    """
    scoring: dict[str, Any] = {"scale": scale, "softcap": softcap, "sinks": sinks, "bias": bias}
    seeing: dict[str, Any] = {"causal": causal, "window": window, "chunk": chunk, "mask": mask}
    results = pure.attention(
        queries, keys, values, **scoring, **seeing, lengths=lengths, key_lengths=key_lengths, return_lse=return_lse
    )
    return jax.tree.map(to_numpy, results)


@in_x64
def gated_delta_rule(
    queries: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    log_decay: ArrayLike,
    beta: ArrayLike,
    memory: ArrayLike | None = None,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The gated delta rule. Queries and keys are used as given, neither normed nor scaled. For each token:

        S ← exp(log_decay) S        S ← S + k (beta (v - Sᵀk))ᵀ        out = Sᵀq

    Args:
        queries: [batch, time, key heads, key dim].
        keys: [batch, time, key heads, key dim].
        values: [batch, time, heads, value dim]. Neighbouring heads share a key head.
        log_decay: [batch, time, heads], or [batch, time, heads, key dim] to decay each row of the memory apart.
        beta: [batch, time, heads]: how strongly each token writes.
        memory: S before the first token, [batch, heads, key dim, value dim]. The default is zeros.

    Returns:
        The outputs, [batch, time, heads, value dim], and the last memory.
    """
    out, last = pure.gated_delta_rule(queries, keys, values, log_decay, beta, memory)
    return to_numpy(out), to_numpy(last)


@in_x64
def mamba2_scan(
    queries: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    step_size: ArrayLike,
    decay_rate: ArrayLike,
    skip: ArrayLike | None = None,
    memory: ArrayLike | None = None,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Mamba-2's scan. For each token and head:

        S ← exp(Δ A) S + (Δ x) Bᵀ        out = S C + D x

    Args:
        queries: C, [batch, time, groups, key dim]. Neighbouring heads share a group.
        keys: B, in the same shape.
        values: x, [batch, time, heads, value dim].
        step_size: Δ, [batch, time, heads], after any bias, softplus and limits.
        decay_rate: A, [heads]. It is negative: `-exp(A_log)`.
        skip: D, [heads] or [heads, value dim].
        memory: S before the first token, [batch, heads, value dim, key dim]. The default is zeros. The delta rule's
            memory has its last two axes the other way round.

    Returns:
        The outputs, in the shape of `values`, and the last memory.
    """
    out, last = pure.mamba2_scan(queries, keys, values, step_size, decay_rate, skip, memory)
    return to_numpy(out), to_numpy(last)


@in_x64
def causal_conv(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    history: ArrayLike | None = None,
    *,
    activation: str | None = None,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The short convolution of recurrent layers, in which each channel has its own taps.

    Args:
        input: [batch, time, channels].
        weight: [channels, taps]. The last tap reads the current token.
        bias: [channels].
        history: The inputs that came before, [batch, taps - 1, channels], oldest first. The default is zeros.
        activation: A name such as "silu", to apply to the outputs.

    Returns:
        The outputs, [batch, time, channels], and the next history.
    """
    out, last = pure.causal_conv(input, weight, bias, history, activation=activation)
    return to_numpy(out), to_numpy(last)
