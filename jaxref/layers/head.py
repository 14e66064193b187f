"""Both ends of a model: the embedding, and the head, whose logits are softcap((W norm(stream) + b) / divisor)."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxref.errors import InputError
from jaxref.hooks.calls import HEAD_IN
from jaxref.kernels import likelihood
from jaxref.kernels.attention import softcap
from jaxref.kernels.likelihood import Likelihood
from jaxref.kernels.product import product
from jaxref.layers.declaration import Declarations, Holds, Scope, Site, Use, Vectors, prefixed, site, weight
from jaxref.layers.joins import Hyper, Stream, reader_of
from jaxref.layers.layer_inputs import LayerInputs
from jaxref.layers.linear import projection
from jaxref.layers.mean_of_streams import MeanOfStreams
from jaxref.layers.norm import Norm, rms_norm
from jaxref.weights.matrix import Matrix


@dataclass(frozen=True)
class Head:
    norm: Norm
    tied: bool = False
    divisor: float = 1.0
    softcap: float | None = None
    hyper: Hyper | None = None
    bias: bool = False

    @property
    def role(self) -> str:
        """Of its matrix."""
        return "embedding" if self.tied else "head"


@dataclass(frozen=True)
class Ends:
    head: Head
    vocab: int
    width: int
    streams: int
    embedding_scale: float
    learned_positions: int | None = None
    layer_inputs: LayerInputs | None = None
    most_tokens: int | None = None
    stand_ins: tuple[tuple[int, int], ...] = ()  # a token, and the one whose rows of the tables it reads
    embedding_epsilon: float | None = None  # of a norm without gains, if the embedding has one
    text_tokens: int | None = None  # higher ids would be embedded by a part that is not computed

    @property
    def only_looks_up(self) -> bool:
        """Whether the first block reads rows of the table as they are."""
        return self.embedding_scale == 1 and self.embedding_epsilon is None

    @property
    def shares(self) -> bool:
        """Whether the embedding leaves values in `at.shared` for the blocks."""
        return self.layer_inputs is not None

    def embed(self, dtype: np.dtype, at: Scope) -> Stream:
        for token, other in self.stand_ins:
            at = replace(at, span=at.span.replace(tokens=jnp.where(at.span.tokens == token, other, at.span.tokens)))
        rows = at.weights["embedding"].look_up(at.span.tokens, dtype) * self.embedding_scale
        if self.embedding_epsilon is not None:
            rows = rms_norm(rows, self.embedding_epsilon)
        if self.text_tokens:  # under jit, the host cannot refuse others
            rows = jnp.where((at.span.valid & (at.span.tokens >= self.text_tokens))[..., None], jnp.nan, rows)
        if given := at.span.embeddings:
            rows = jnp.where(given.where[..., None], given.vectors.astype(dtype), rows)
        if self.learned_positions:
            positions = jnp.where(at.span.valid, at.span.positions, 0)  # padding may stand beyond the table
            learned = at.weights["position_embedding"].look_up(positions, dtype)
            rows += jnp.where((positions < self.learned_positions)[..., None], learned, jnp.nan)
        if self.most_tokens:  # under jit, the host cannot refuse more
            rows = jnp.where((at.span.valid & (at.span.positions >= self.most_tokens))[..., None], jnp.nan, rows)
        stream, hyper = jnp.tile(rows, self.streams), self.head.hyper
        stream = at("embedding", hyper.spread(stream, at) if isinstance(hyper, MeanOfStreams) else stream)
        if self.layer_inputs:
            self.layer_inputs.leave(stream[..., : self.width], at.within("", "inputs_"))
        return stream

    def normed(self, stream: Stream, at: Scope) -> Vectors:
        if (given := at.span.embeddings) and given.before_head is not None:
            stream += given.before_head.astype(stream.dtype)
        return at("head.in", reader_of(self.head.hyper, self.head.norm).read(stream, at.within("head."))[0])

    def logits(self, normed: Vectors, at: Scope) -> Float[Array, "batch time vocab"]:
        return self._logits_of(self.operand(normed, at), at.weights[self.head.role], 0, at)

    def some_logits(self, normed: Vectors, first: Array, size: int, at: Scope) -> Float[Array, "batch time size"]:
        return self._logits_of(self.operand(normed, at), at.weights[self.head.role].tile(first, size), first, at)

    def likelihood(self, normed: Vectors, targets: Int[Array, "batch time"], at: Scope) -> Likelihood:
        if at.whole.watched("head.output.product", "logits"):
            raise InputError("scoring never holds all the logits, so they cannot be hooked: use jaxref.forward")
        x, head = self.operand(normed, at), at.weights[self.head.role]
        return likelihood.by_tile(lambda rows, first: self._logits_of(x, rows, first, at.by_tile), head, targets)

    def operand(self, normed: Vectors, at: Scope) -> Vectors:
        return at("head.output.operand", normed, weight=at.weights[self.head.role])

    def _logits_of(self, x: Vectors, matrix: Matrix, first: Array | int, at: Scope) -> Array:
        """`matrix` has the head's rows from the `first` on."""
        products = self.biased(product(x, matrix), likelihood.ids_of(matrix, first), at)
        products = at("head.output.product", products, weight=matrix)
        return at("logits", self.as_logits(products), uncapped=products / self.head.divisor)

    def biased(self, products: Array, ids: Array, at: Scope) -> Array:
        """Each product has the bias of the token in `ids` added."""
        return products + at.weights["head_bias"][ids].astype(products.dtype) if self.head.bias else products

    def as_logits(self, products: Array) -> Array:
        return softcap(products / self.head.divisor, self.head.softcap)

    def declare_embedding(self) -> Declarations:
        yield weight("embedding", Use.TABLE, vocab=self.vocab, width=self.width).given(sliced=True)
        if self.learned_positions:
            table = weight("position_embedding", Use.TABLE, positions=self.learned_positions, width=self.width)
            yield table.given(sliced=True)
        if isinstance(self.head.hyper, MeanOfStreams):
            yield from self.head.hyper.declare_spread(self.width)
        yield site("embedding", "the stream that layer 0 reads", width=self.streams * self.width)
        if self.layer_inputs:
            yield from prefixed(self.layer_inputs.declare(self.width), "", "inputs_")

    def declare(self) -> Declarations:
        head = self.head
        yield from self.declare_embedding()
        yield from prefixed(reader_of(head.hyper, head.norm).declare(self.width, adds=False), "head.", "")
        yield site("head.in", "the stream after the final norm", Holds.NORMED, width=self.width).given(steps=0)
        output = projection("output", self.vocab, self.width, HEAD_IN, trained=False, axes=("vocab", "width"))
        for each in prefixed(output, "head.", ""):
            if isinstance(each, Site):
                yield replace(each, role=head.role)
            elif not head.tied:
                yield replace(each, name=head.role, sliced=True)
        if head.bias:
            yield weight("head_bias", Use.BIAS, vocab=self.vocab)
        steps = None if head.softcap is None and head.divisor == 1 else 1
        yield site("logits", "the result", Holds.LOGITS, vocab=self.vocab).given(softcap=head.softcap, steps=steps)
