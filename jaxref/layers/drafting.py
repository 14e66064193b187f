"""What a drafter has besides ordinary blocks. It guesses token i + 2 from the target's state h at token i.

Its stream begins as e, the embedding of token i + 1, and its first sublayer makes the real stream from e and h.
"""

from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxref.kernels.cache import KVCache
from jaxref.kernels.ranking import among_best
from jaxref.layers.attention import Attention
from jaxref.layers.block import Block, Sublayer, SublayerInput
from jaxref.layers.declaration import Declarations, Layer, Scope, Use, Vectors, Weight, prefixed, site, weight
from jaxref.layers.hashed_experts import RouteTable
from jaxref.layers.head import Ends
from jaxref.layers.joins import Residual, Stream
from jaxref.layers.linear import linear, projection
from jaxref.layers.norm import Norm

# In `at.shared`: the target's state, or in its stead what the drafter's last step gave; and the embedding.
HIDDEN, FED_BACK, EMBEDDED = "target's state", "last step's state", "next token"
ENTRY = "input"


@dataclass(frozen=True)
class JoinedInput(Layer):
    """W [norm_e(e); norm_h(h)]. Gemma 4's assistants have no norms here."""

    target_width: int
    input_norm: Norm | None
    hidden_first: bool = False

    def apply(self, e: Vectors, state: None, at: Scope) -> tuple[Vectors, None]:
        h = at("hidden", at.shared[HIDDEN if HIDDEN in at.shared else FED_BACK])
        if self.input_norm:
            e, h = self.input_norm(e, "embedding_norm", at), self.input_norm(h, "hidden_norm", at)
        return linear(jnp.concatenate([h, e] if self.hidden_first else [e, h], axis=-1), "projection", at), None

    def declare(self, width: int) -> Declarations:
        yield site("hidden", "the target's state, or the last step's", width=self.target_width)
        for role in ("embedding_norm", "hidden_norm") if self.input_norm else ():
            yield from self.input_norm.declare(role, self.target_width)  # type: ignore[union-attr]
        yield from projection("projection", width, 2 * self.target_width, "draft_in")


@dataclass(frozen=True)
class FusedInput(Layer):
    """EAGLE-3's W [h₁; h₂; h₃], of several layers' streams. A later step takes the last one's state as it is."""

    target_width: int
    streams: int
    joint_norm: Norm | None = None  # of all the streams as one vector
    stream_norm: Norm | None = None  # and then of each

    def apply(self, e: Vectors, state: None, at: Scope) -> tuple[Vectors, None]:
        at.shared[EMBEDDED] = e
        if FED_BACK in at.shared:
            return at.shared[FED_BACK], None
        h = at("hidden", at.shared[HIDDEN])
        h = self.joint_norm(h, "norm", at) if self.joint_norm else h
        if norm := self.stream_norm:
            streams = enumerate(jnp.split(h, self.streams, axis=-1))
            h = jnp.concatenate([norm(each, f"norm_{number}", at) for number, each in streams], axis=-1)
        return linear(h, "projection", at), None

    def declare(self, width: int) -> Declarations:
        joined = self.streams * self.target_width
        yield site("hidden", "the target's streams, side by side", width=joined)
        if self.joint_norm:
            yield from self.joint_norm.declare("norm", joined)
        for number in range(self.streams) if self.stream_norm else ():
            yield from self.stream_norm.declare(f"norm_{number}", self.target_width)  # type: ignore[union-attr]
        yield from projection("projection", width, joined, "draft_in")


@dataclass(frozen=True)
class Entry(Sublayer):
    """Its layer's output takes the place of the stream, which may have had another width."""

    @classmethod
    def before(cls, block: Block, layer: Layer) -> Block:
        return Block(sublayers=(cls(ENTRY, layer, Residual(None), "joined"), *block.sublayers))

    def apply(self, stream: Stream, reading: SublayerInput, state: Any, at: Scope) -> tuple[Stream, Any]:
        return self.layer.apply(stream, state, at.within(f"{self.name}.", self.roles))

    def declare(self, width: int) -> Declarations:
        return prefixed(self.layer.declare(width), f"{self.name}.", self.roles)


@dataclass(frozen=True)
class AttentionWithEmbedding(Attention):
    """EAGLE-3's: its queries, keys and values are made from [norm_e(e); x]."""

    def apply(self, x: Vectors, cache: KVCache | None, at: Scope) -> tuple[Vectors, KVCache | None]:
        e = self.norm(at.shared[EMBEDDED], "embedding_norm", at)
        return super().apply(jnp.concatenate([e, x], axis=-1), cache, at)

    def declare(self, width: int) -> Declarations:
        yield from self.norm.declare("embedding_norm", width)
        for wide, own in zip(super().declare(2 * width), super().declare(width), strict=True):
            yield own if own.name.startswith("output") else wide


@dataclass(frozen=True)
class NormedResidual(Residual):
    """norm(stream) + layer(norm(stream))."""

    def read(self, stream: Stream, at: Scope) -> tuple[Vectors, Vectors]:
        normed, _ = super().read(stream, at)
        return normed, normed

    def add(self, stream: Stream, y: Vectors, strengths: Any) -> Stream:
        return strengths + y


@dataclass(frozen=True)
class Clusters:
    """Only the tokens of the `chosen` best clusters keep their logits. All others get the least of those, less 1."""

    count: int
    chosen: int
    of_token: RouteTable

    def applied(self, logits: Array, scores: Float[Array, "batch time clusters"]) -> Array:
        kept = among_best(scores, self.chosen)[..., self.of_token.routes]
        return jnp.where(kept, logits, jnp.where(kept, logits, jnp.inf).min(axis=-1, keepdims=True) - 1)


@dataclass(frozen=True, kw_only=True)
class DraftEnds(Ends):
    """Its `vocab` counts the rows of its head, which may stand for only some of the target's `tokens`."""

    table: tuple[int, int]  # the embedding's shape
    borrowed: tuple[str, ...]  # the roles of the weights that are the target's
    # What the next step takes for h: the last stream, that after the final norm, or a projection of the latter.
    feeds_back: Literal["stream", "normed", "projected"] = "normed"
    tokens: RouteTable | None = None
    clusters: Clusters | None = None

    def next_state(self, stream: Stream, normed: Vectors, at: Scope) -> Vectors:
        if self.feeds_back == "projected":
            return at("next", linear(normed, "feedback", at))
        return at("next", stream if self.feeds_back == "stream" else normed)

    def cluster_scores(self, normed: Vectors, at: Scope) -> Float[Array, "batch time clusters"]:
        return linear(normed, "clusters", at)

    def proposals(self, normed: Vectors, at: Scope) -> Float[Array, "batch time vocab"]:
        """Logits for the target's whole vocabulary. A token that the drafter cannot propose has -inf."""
        logits = self.logits(normed, at)
        if self.clusters:
            return self.clusters.applied(logits, self.cluster_scores(normed, at))
        if self.tokens:
            whole = jnp.full((*logits.shape[:2], self.table[0]), -jnp.inf, logits.dtype)
            return whole.at[..., self.tokens.routes].set(logits)
        return logits

    def declare_embedding(self) -> Declarations:
        rows, width = self.table
        yield weight("embedding", Use.TABLE, vocab=rows, width=width).given(sliced=True)
        yield site("embedding", "that of the token after the last that the target has read", width=width)

    def declare(self) -> Declarations:
        yield from (each for each in super().declare() if not (isinstance(each, Weight) and each.name in self.borrowed))
        if self.clusters:
            yield from projection("clusters", self.clusters.count, self.width, trained=False)
        if self.feeds_back == "projected":
            yield from projection("feedback", self.table[1], self.width)
        width = self.table[1] if self.feeds_back == "projected" else self.width
        yield site("next", "what the next step takes for the target's state", width=width)
