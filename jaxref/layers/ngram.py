"""N-gram embeddings: rows of a large table, found by hashing the last few tokens, and gated into the streams."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int

from jaxref.kernels.convolution import causal_convolution, latest
from jaxref.kernels.precision import in_x64
from jaxref.layers.declaration import Constant, Declarations, Layer, ReadConstant, Scope, Use, weight
from jaxref.layers.joins import Stream, norm_streams
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import BLOCKS_NORM, Norm
from jaxref.layers.recurring import convolution_taps


class NgramState(struct.PyTreeNode):
    tokens: Int[Array, "batch size-1"]
    ring: Float[Array, "batch reach channels"]


@dataclass(frozen=True)
class NgramEmbedding(Layer):
    """Adds to the stream an embedding of the hashed 2-grams to `size`-grams that end at each token."""

    size: int
    heads_per_size: int
    dim: int
    taps: int
    boundary_token: int  # an n-gram does not reach back across this token
    rows_multiple: int  # that the table is padded to
    rows: int = 0
    multipliers: tuple[int, ...] = ()
    moduli: tuple[int, ...] = ()
    offsets: tuple[int, ...] = ()
    norm: Norm = BLOCKS_NORM
    streams: int = 1

    keeps = "ngram"
    needs_x64 = True

    @property
    def heads(self) -> int:
        return (self.size - 1) * self.heads_per_size

    def apply(self, x: Stream, state: NgramState, at: Scope) -> tuple[Stream, NgramState]:
        history, depths = jnp.concatenate([state.tokens, at.span.tokens], axis=1), at.span.depths
        embedded = at.weights["table"].look_up(self._rows(history, depths), x.dtype).reshape(*x.shape[:2], self.dim)
        value = linear(embedded, "value", at)
        keys = norm_streams(self.norm, self.streams, linear(embedded, "key", at), "key_norm", at)
        queries = norm_streams(self.norm, self.streams, x, "query_norm", at)
        products = (keys * queries).reshape(*x.shape[:2], self.streams, -1)
        match = products.sum(-1, keepdims=True) * value.shape[-1] ** -0.5
        gate = jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt(jnp.maximum(jnp.abs(match), 1e-6)))
        gated = (gate * value[:, :, None]).reshape(x.shape)
        normed = norm_streams(self.norm, self.streams, gated, "convolution_norm", at)
        taps = at.weights["convolution"]
        convolved, ring = causal_convolution(normed, taps, state.ring, at.span.lengths, self.size, depths)
        return gated + jax.nn.silu(convolved), NgramState(latest(history, at.span.lengths, self.size - 1), ring)

    @in_x64  # the hashes are 64-bit integers, whatever the floats are
    def _rows(self, history: Int[Array, "batch size-1+time"], depths: Array | None) -> Int[Array, "batch time heads"]:
        """Each head's row: the xor of token * multiplier over its n-gram, modulo the head's own prime."""
        history = history.astype(jnp.int64)
        tokens = history[:, self.size - 1 :]
        mixed, cut_off, hashes = tokens * self.multipliers[0], jnp.zeros(tokens.shape, bool), []
        for back in range(1, self.size):
            earlier = history[:, self.size - 1 - back : -back]
            cut_off |= (earlier == self.boundary_token) | (depths is not None and depths < back)
            mixed ^= jnp.where(cut_off, self.boundary_token, earlier) * self.multipliers[back]
            hashes += [mixed] * self.heads_per_size
        rows = jnp.stack(hashes, axis=-1) % np.array(self.moduli, np.int64) + np.array(self.offsets, np.int64)
        return rows.astype(jnp.int32)

    def declare(self, width: int) -> Declarations:
        yield weight("table", Use.TABLE, hashes=self.rows, channels=self.dim // self.heads).given(sliced=True)
        yield from projection("value", width // self.streams, self.dim, trained=False)
        yield from projection("key", width, self.dim, trained=False)
        for part in ("key", "query", "convolution"):
            yield from self.norm.declare(f"{part}_norm", width, streams=self.streams)
        yield convolution_taps(width, self.taps)

    def with_constants(self, read: ReadConstant) -> "NgramEmbedding":
        """safetensors hold the hashes as tensors, and GGUF as metadata."""
        sizes = {"moduli": (self.heads, 1), "offsets": (self.heads, 0), "multipliers": (self.size, 0)}
        stored = {
            name: read(Constant(f"ngram_{name}", (size,), least, held=getattr(self, name)))
            for name, (size, least) in sizes.items()
        }
        if not (hashes := {name: tuple(each.tolist()) for name, each in stored.items() if each is not None}):
            return self
        needed = max(map(sum, zip(hashes["offsets"], hashes["moduli"], strict=True)))
        return replace(self, rows=needed + -needed % self.rows_multiple, **hashes)  # type: ignore[arg-type]

    def init_state(self, zeros: Callable[..., Array], width: int, capacity: int) -> NgramState:
        tokens = jnp.full_like(zeros(self.size - 1), self.boundary_token, jnp.int32)
        return NgramState(tokens, zeros((self.taps - 1) * self.size, width))
