"""Chunks as a batch on some devices, and that batch's loss and gradient."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import struct
from jax import Array
from jax.sharding import Mesh

from jaxref.corpus.windows import Window
from jaxref.errors import InputError
from jaxref.evaluation.estimates import Mean
from jaxref.evaluation.scoring import window_scores
from jaxref.kernels.tiles import round_up
from jaxref.model import Model
from jaxref.running.backward import Batch, Objective, backward
from jaxref.running.executor import Executor
from jaxref.running.mesh import mesh_of, size_of, split_by_rows
from jaxref.running.options import Options
from jaxref.running.rows import for_loss, with_shares
from jaxref.spec import Spec
from jaxref.weights.matrix import Weights
from jaxref_training.chunk_file import Chunks
from jaxref_training.methods import Arrays, Trained, TrainingMethod

Lesson = tuple[Batch, Objective]
KEPT_BYTES = 1 << 28  # of a teacher's streams, on the host


class Scored(NamedTuple):
    """For the scored tokens of each chunk: the cross-entropy in nats, and whether the token was the likeliest."""

    losses: Sequence[np.ndarray]
    hits: Sequence[np.ndarray]
    exact_match: float | None = None  # of the records' greedy answers


def mesh_for(devices: int, batch: int) -> Mesh | None:
    present = jax.local_devices()
    if devices > len(present):
        raise InputError(f"--devices is {devices}, but JAX finds {len(present)}")
    return mesh_of(present[: devices or batch])


def _padded(length: int) -> int:
    """One of two lengths in each doubling, so that few programs are compiled."""
    return round_up(int(length), max(1 << int(length - 1).bit_length() >> 2, 16))


def batch_of(spec: Spec, chunks: Chunks, dtype: Any, mesh: Mesh | None = None, rows: int = 0) -> Batch:
    """Filled up to `rows`, and to an equal number on each device, with copies that count for nothing."""
    rows = round_up(max(rows, len(chunks)), size_of(mesh))
    filled = chunks[np.arange(rows) % len(chunks)]
    lengths = (width := filled.tokens.shape[1]) - filled.scored[:, ::-1].argmax(axis=1)
    part, mask = np.s_[:, : _padded(lengths.max())], filled.scored & (np.arange(rows) < len(chunks))[:, None]
    positions = None if filled.position_ids is None else filled.position_ids[part]
    _, batch = for_loss(spec, filled.tokens[part], mask[part], lengths, None, dtype, position_ids=positions, exact=True)
    if positions is None:
        batch = batch._replace(span=batch.span.replace(context=np.full(rows, width, np.int32)))
    return split_by_rows(with_shares(batch), mesh)


class Teacher:
    """Makes lessons, in which another model may learn to predict as this one does. It reads each batch only once."""

    def __init__(self, model: Model, dtype: np.dtype, mesh: Mesh | None) -> None:
        self._executor, self._dtype, self._streams = Executor(model, mesh), dtype, dict[bytes, Any]()

    def lesson(self, chunks: Chunks, own: float = 1.0, anchor: float = 0.0) -> Lesson:
        """The loss is `own` * cross-entropy + `anchor` * KL(teacher ‖ model)."""
        executor, key = self._executor, chunks.tokens.tobytes() + chunks.scored.tobytes()
        batch, stream = batch_of(executor.spec, chunks, self._dtype, executor.mesh), self._streams.get(key)
        time = batch.shares.shape[1]
        if anchor and stream is None:
            stream = np.asarray(executor.run(batch.span, None, Options(time, self._dtype)).stream)
            if stream.nbytes + sum(each.nbytes for each in self._streams.values()) <= KEPT_BYTES:
                self._streams[key] = stream
        most = min(_padded(chunks.scored.sum(axis=1).max()), time)
        return batch, Objective(split_by_rows(stream, executor.mesh) if anchor else None, own, anchor, most)


class _Learning(struct.PyTreeNode):
    method: TrainingMethod = struct.field(pytree_node=False)
    trained: Arrays

    def values(self, weights: Weights) -> Arrays:
        return self.trained

    def substituted(self, weights: Weights, values: Arrays) -> Weights:
        return self.method.apply(weights, values)


def loss_and_gradient(
    method: TrainingMethod, mesh: Mesh | None, model: Model, trained: Trained, lessons: Sequence[Lesson]
) -> tuple[Array, Trained]:
    """Summed over the lessons. Nothing below the first trained layer is differentiated."""
    variables: dict = {layer: _Learning(method, values) for layer, values in trained.items()}
    executor, gradient = Executor(model, mesh), dict[Any, Arrays]()

    def collect(layer: Any, part: Arrays) -> None:
        gradient[layer] = _sum(gradient[layer], part) if layer in gradient else part

    first, *others = (backward(executor, batch, variables, collect, objective=aim) for batch, aim in lessons)
    return sum(others, first), gradient


_sum = jax.jit(optax.tree.add)


def scored_tokens(executor: Executor, chunks: Chunks, dtype: Any) -> Scored:
    places = map(np.flatnonzero, chunks.scored)
    windows = (
        Window(tokens[: at[-1] + 1], at[0], counted=scored[at[0] : at[-1] + 1])
        for tokens, scored, at in zip(chunks.tokens, chunks.scored, places, strict=True)
    )
    scores = window_scores(executor, windows, Options(chunks.tokens.shape[1], np.dtype(dtype), declared=True))
    losses, hits = zip(*((window.kept(loss), window.kept(hit)) for window, loss, hit in scores), strict=True)
    return Scored(losses, hits)


def mean_of(losses: Iterable[np.ndarray]) -> Mean:
    mean = Mean()
    with np.errstate(invalid="ignore", over="ignore"):  # a loss that is not finite is reported in words
        for chunk in losses:
            mean.add(chunk)
    return mean
