"""N-gram embeddings: rows of a large table, found by hashing the last few tokens, and gated into the streams."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxref.errors import InputError
from jaxref.kernels.convolution import causal_convolution, latest
from jaxref.layers.hyper_connections import norm_streams
from jaxref.layers.linear import linear
from jaxref.spec import NgramEmbedding, Norm
from jaxref.state import NgramState, Span
from jaxref.weights.matrix import Weights


def ngram_rows(
    spec: NgramEmbedding, before: Int[Array, "batch size-1"], tokens: Int[Array, "batch time"]
) -> Int[Array, "batch time heads"]:
    """Each head's row: the xor of token * multiplier over its n-gram, modulo the head's own prime."""
    if jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise InputError("n-gram hashes are 64-bit integers: work inside `with jax.enable_x64(True):`, in any dtype")
    history, time = jnp.concatenate([before, tokens], axis=1).astype(jnp.int64), tokens.shape[1]
    mixed, cut_off, hashes = tokens.astype(jnp.int64) * spec.multipliers[0], jnp.zeros(tokens.shape, bool), []
    for back in range(1, spec.size):
        earlier = history[:, spec.size - 1 - back :][:, :time]
        cut_off |= earlier == spec.boundary_token
        mixed ^= jnp.where(cut_off, spec.boundary_token, earlier) * spec.multipliers[back]
        hashes += [mixed] * spec.heads_per_size
    return jnp.stack(hashes, axis=-1) % np.array(spec.moduli, np.int64) + np.array(spec.offsets, np.int64)


def ngram_embedding(
    spec: NgramEmbedding, norm: Norm, weights: Weights, state: NgramState, stream: Array, span: Span
) -> tuple[Float[Array, "batch time streams*width"], NgramState]:
    """What to add to the stream. If `weights` has `row_numbers`, its table holds only those rows, in that order."""
    batch, time, _ = stream.shape
    rows = ngram_rows(spec, state.tokens, span.tokens)
    if "row_numbers" in weights:
        rows = jnp.searchsorted(weights["row_numbers"], rows)
    embedded = weights["table"].look_up(rows, stream.dtype).reshape(batch, time, spec.dim)

    value = linear(embedded, weights["value"])
    width = value.shape[-1]
    streams = stream.shape[-1] // width
    keys = norm_streams(norm, streams, linear(embedded, weights["key"]), weights["key_norm"])
    queries = norm_streams(norm, streams, stream, weights["query_norm"])
    match = (keys * queries).reshape(batch, time, streams, width).sum(axis=-1, keepdims=True) * width**-0.5
    gate = jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt(jnp.maximum(jnp.abs(match), 1e-6)))
    gated = (gate * value[:, :, None]).reshape(stream.shape)

    normed = norm_streams(norm, streams, gated, weights["convolution_norm"])
    convolved, ring = causal_convolution(normed, weights["convolution"], state.ring, span.lengths, dilation=spec.size)
    tokens = latest(jnp.concatenate([state.tokens, span.tokens], axis=1), span.lengths, spec.size - 1)
    return gated + jax.nn.silu(convolved), NgramState(tokens, ring)
