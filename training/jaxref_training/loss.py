"""The loss of a batch and its gradient. Each block is one jitted call, so equal layers cost one compilation."""

from collections.abc import Iterable

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxref.hooks.arithmetic import Controls
from jaxref.layers import block, head
from jaxref.layers.rope import for_context
from jaxref.model import Model
from jaxref.running.compiling import compiled, compiled_with
from jaxref.running.executor import Resident
from jaxref.running.pullback import Pullback
from jaxref.spec import Block, Head
from jaxref.state import Span
from jaxref.weights.matrix import Matrix, Weights
from jaxref_training.batches import Batch, batch_of, by_rows
from jaxref_training.corpus import Chunks
from jaxref_training.head_loss import Rows, loss_and_cotangent
from jaxref_training.methods import Arrays, Method, Trained


def loss_and_gradient(
    method: Method, mesh: Mesh | None, model: Model, base: Model, trained: Trained, batch: Batch
) -> tuple[Array, Trained]:
    """Cross-entropy + anchor * KL(base || model). Nothing below the first trained layer is differentiated."""
    first, layers, anchor = min(trained), range(model.spec.layers), method.settings.anchor
    anchored = _frozen_stream(base, mesh, batch, layers) if anchor else None
    stream, tape = _frozen_stream(model, mesh, batch, layers[:first]), []
    for layer in layers[first:]:
        spec, weights = for_context(model.spec.blocks[layer], stream.shape[1]), model.blocks[layer]
        stream, pullback = _linearised_block(spec, method, mesh, weights, trained[layer], stream, batch.span)
        tape.append(pullback)
    loss, cotangent = _head_gradient(model.spec.head, anchor, mesh, _head_weights(model), stream, anchored, batch)
    gradient = {}
    for layer in reversed(layers[first:]):
        gradient[layer], cotangent = _pull_back(tape.pop(), model.blocks[layer], trained[layer], cotangent)
    return loss, gradient


def mean_loss(model: Model, chunks: Chunks, dtype: np.dtype, mesh: Mesh | None = None, rows: int = 1) -> float:
    """The cross-entropy in nats, over every scored token, `rows` chunks at a time."""
    total, rows = 0.0, max(rows, mesh.size if mesh else 1)
    for start in range(0, len(chunks), rows):
        part = chunks[start : start + rows]
        batch = batch_of(part, dtype, mesh, rows)
        stream = _frozen_stream(model, mesh, batch, range(model.spec.layers))
        total += float(_cross_entropy(model.spec.head, mesh, _head_weights(model), stream, batch)) * part.scored.sum()
    return float(total / chunks.scored.sum())


def _frozen_stream(model: Model, mesh: Mesh | None, batch: Batch, layers: Iterable[int]) -> Array:
    stream = Resident(model).embed(batch.span, batch.shares.dtype)
    for layer in layers:
        spec = for_context(model.spec.blocks[layer], stream.shape[1])
        stream = _frozen_block(spec, mesh, model.blocks[layer], stream, batch.span)
    return stream


def _head_weights(model: Model) -> tuple[Weights, Matrix]:
    return Resident(model).head_weights, model.head_matrix


def _block(spec: Block, mesh: Mesh | None, weights: Weights, stream: Array, span: Span) -> Array:
    def run(weights: Weights, rows: tuple[Array, Span]) -> Array:
        return block.block(spec, weights, None, *rows, Controls()).stream

    return by_rows(run, mesh)(weights, (stream, span))


_frozen_block = compiled(_block, "spec", "mesh")


@compiled_with("spec", "method", "mesh")
def _linearised_block(
    spec: Block, method: Method, mesh: Mesh | None, weights: Weights, trained: Arrays, stream: Array, span: Span
) -> tuple[Array, Pullback]:
    def run(trained: Arrays, stream: Array) -> Array:
        return _block(spec, mesh, method.apply(weights, trained), stream, span)

    stream, function = jax.vjp(run, trained, stream)
    return stream, Pullback.of(function, (weights, trained))


@compiled
def _pull_back(pullback: Pullback, weights: Weights, trained: Arrays, cotangent: Array) -> tuple[Arrays, Array]:
    return pullback((weights, trained), cotangent)


@compiled_with("spec", "mesh")
def _cross_entropy(
    spec: Head, mesh: Mesh | None, weights: tuple[Weights, Matrix], stream: Array, batch: Batch
) -> Array:
    def losses(weights: tuple[Weights, Matrix], rows: tuple[Array, Batch]) -> Array:
        stream, batch = rows
        return head.likelihood(spec, *weights, stream, batch.span.start, batch.targets, Controls()).loss * batch.shares

    return by_rows(losses, mesh)(weights, (stream, batch)).sum()


@compiled_with("spec", "anchor", "mesh")
def _head_gradient(
    spec: Head,
    anchor: float,
    mesh: Mesh | None,
    weights: tuple[Weights, Matrix],
    stream: Array,
    anchored: Array | None,
    batch: Batch,
) -> tuple[Array, Array]:
    on_device = by_rows(lambda weights, rows: loss_and_cotangent(spec, anchor, weights[0], weights[1], rows), mesh)
    losses, cotangent = on_device(weights, Rows(stream, anchored, batch.targets, batch.shares))
    return losses.sum(), cotangent
