"""Chunks as a batch on some devices, and that batch's loss and gradient."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import Mesh

from jaxref.errors import InputError
from jaxref.evaluation.estimates import Mean
from jaxref.kernels.span import Span
from jaxref.kernels.tiles import round_up
from jaxref.model import Model
from jaxref.running.backward import Batch, Objective, backward
from jaxref.running.executor import Executor
from jaxref.running.mesh import mesh_of, size_of, split_by_rows
from jaxref.running.options import Options
from jaxref.weights.matrix import Weights
from jaxref_training.chunk_file import Chunks
from jaxref_training.methods import Arrays, Trained, TrainingMethod

Losses = list[np.ndarray]  # of each chunk's scored tokens


def mesh_for(devices: int, batch: int) -> Mesh | None:
    present = jax.local_devices()
    if devices > len(present):
        raise InputError(f"--devices is {devices}, but JAX finds {len(present)}")
    return mesh_of(present[: devices or batch])


def batch_of(chunks: Chunks, dtype: Any, mesh: Mesh | None = None, rows: int = 0) -> Batch:
    """Filled up to `rows`, and to an equal number on each device, with copies that count for nothing."""
    rows = round_up(max(rows, len(chunks)), size_of(mesh))
    filled = chunks[np.arange(rows) % len(chunks)]
    time = filled.tokens.shape[1]
    lengths = time - filled.scored[:, ::-1].argmax(axis=1)
    counted = np.roll(filled.scored, -1, axis=1) & (np.arange(rows) < len(chunks))[:, None]
    span = Span.of([row[:length] for row, length in zip(filled.tokens, lengths, strict=True)], time, context=time)
    batch = Batch(span, np.roll(filled.tokens, -1, axis=1), (counted / counted.sum()).astype(dtype))  # type: ignore[arg-type]
    return split_by_rows(batch, mesh)


class _Learning(struct.PyTreeNode):
    method: TrainingMethod = struct.field(pytree_node=False)
    trained: Arrays

    def values(self, weights: Weights) -> Arrays:
        return self.trained

    def substituted(self, weights: Weights, values: Arrays) -> Weights:
        return self.method.apply(weights, values)


def loss_and_gradient(
    method: TrainingMethod, mesh: Mesh | None, model: Model, base: Model, trained: Trained, batch: Batch
) -> tuple[Array, Trained]:
    """Cross-entropy + anchor * KL(base || model). Nothing below the first trained layer is differentiated."""
    objective = None
    if method.settings.anchor:
        options = Options(batch.shares.shape[1], method.dtype)
        objective = Objective(Executor(base, mesh).run(batch.span, None, options).stream, anchor=method.settings.anchor)
    variables: dict = {layer: _Learning(method, values) for layer, values in trained.items()}
    gradient: dict = {}
    loss = backward(Executor(model, mesh), batch, variables, gradient.__setitem__, objective=objective)
    return loss, gradient


def token_losses(model: Model, chunks: Chunks, dtype: np.dtype, mesh: Mesh | None = None, rows: int = 1) -> Losses:
    """The cross-entropy in nats of every scored token, `rows` chunks at a time."""
    found, rows = Losses(), max(rows, size_of(mesh))
    executor, options = Executor(model, mesh), Options(chunks.tokens.shape[1], np.dtype(dtype))
    for start in range(0, len(chunks), rows):
        part = chunks[start : start + rows]
        span, targets, shares = batch_of(part, dtype, mesh, rows)
        losses = executor.likelihood(executor.run(span, None, options), targets).loss
        values, scored = np.asarray(losses, np.float64), np.asarray(shares) > 0
        found += [values[row, scored[row]] for row in np.flatnonzero(scored.any(axis=1))]
    return found


def mean_of(losses: Iterable[np.ndarray]) -> Mean:
    mean = Mean()
    with np.errstate(invalid="ignore", over="ignore"):  # a loss that is not finite is reported in words
        for chunk in losses:
            mean.add(chunk)
    return mean
