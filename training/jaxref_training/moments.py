"""The second moments of what each down projection reads, gathered through the sites one layer at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from jaxref.hooks.patches import Capturer
from jaxref.hooks.sites import Holds
from jaxref.model import Model
from jaxref.running.executor import Executor, Pass
from jaxref.running.options import Options
from jaxref_training.chunk_file import Chunks
from jaxref_training.loss import batch_of

TOKENS_AT_ONCE = 1024
UNROUTED = 0.1  # what a token counts for at an expert that the router did not send it to

Moments = dict[str, np.ndarray]  # by the role of a down projection: [*experts, neurons, neurons], in float64


def moments_by_layer(model: Model, texts: Sequence[Chunks], dtype: np.dtype) -> Iterator[Moments]:
    """Σ h hᵀ over every token of `texts`. Only their residual streams, and one layer's moments, are held at once."""
    executor = Executor(model)
    passes = [executor.embed(span, None, options) for chunks in texts for span, options in _batches(chunks, dtype)]
    for layer in range(model.spec.layers):
        downs = (weight for weight in model.spec.weights_of(layer).values() if weight.by_column)
        moments = {down.name: np.zeros((*down.shape[:-2], down.shape[-1], down.shape[-1])) for down in downs}
        for number, current in enumerate(passes):
            if layer in model.spec.routers:
                _read_block(executor, replace(current), layer, moments, _in_turn(executor, current, layer, number))
            _read_block(executor, current, layer, moments)
        yield moments


def _batches(chunks: Chunks, dtype: np.dtype) -> Iterator[tuple]:
    time = chunks.tokens.shape[1]
    rows = int(np.clip(TOKENS_AT_ONCE // time, 1, len(chunks)))
    for start in range(0, len(chunks), rows):
        span = batch_of(part := chunks[start : start + rows], dtype, rows=rows).span
        yield span.replace(lengths=span.lengths * (np.arange(rows) < len(part))), Options(time, dtype)


def _in_turn(executor: Executor, current: Pass, layer: int, number: int) -> np.ndarray:
    """Routes that deal the tokens out evenly, so that an expert which the text seldom visits is measured too."""
    router, (batch, time) = executor.spec.routers[layer], current.span.tokens.shape
    shape = router.shape(batch, time, time)
    return ((np.arange(np.prod(shape)) + number) % router.experts).reshape(shape).astype(np.int32)


def _read_block(
    executor: Executor, current: Pass, layer: int, moments: Moments, forced: np.ndarray | None = None
) -> None:
    """Takes `current` through one block, and adds to `moments`. Under `forced` routes, only to those of the experts."""
    sites, router = executor.spec.sites_of(layer).values(), executor.spec.routers.get(layer)
    operands = {site.role: site.name for site in sites if site.holds is Holds.OPERAND and site.role in moments}
    watcher = Capturer(frozenset([*operands.values(), *([router.name] if router else [])]))
    routes: dict = {} if forced is None else {layer: forced}
    executor.run_blocks(
        current, replace(current.options, routes=routes, observers={layer: (watcher,)}), range(layer, layer + 1)
    )
    valid = np.asarray(current.span.valid)
    seen = {name.partition(".")[2]: np.asarray(current.captured.pop(name))[valid] for name in list(current.captured)}
    for role, total in moments.items():
        hidden = seen[operands[role]]
        if router and total.ndim > 2:
            for expert in np.unique(seen[router.name]):
                rows = hidden[seen[router.name] == expert]
                total[expert] += (1 if forced is None else UNROUTED) * (rows.T @ rows)
        elif forced is None:
            total += hidden.T @ hidden
