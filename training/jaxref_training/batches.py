"""Chunks as a step reads them, and the devices that they are split over."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxref.errors import InputError
from jaxref.kernels.span import Span
from jaxref.kernels.tiles import round_up
from jaxref.running.backward import Batch
from jaxref.running.mesh import mesh_of, size_of, split_by_rows
from jaxref_training.corpus import Chunks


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
