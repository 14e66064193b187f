"""Whole next-token distributions, a few positions at a time, and how far they lie from one another."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxref.corpus.windows import Window
from jaxref.evaluation.scoring import reader_of
from jaxref.kernels.likelihood import divergence
from jaxref.kernels.span import Span
from jaxref.kernels.tiles import round_up, tiles
from jaxref.running.batching import batched, chunk_length
from jaxref.running.executor import Executor
from jaxref.running.mesh import filled, on_host
from jaxref.running.options import Options

POSITIONS = 64  # in a tile. It divides every chunk's length.


class Side(Protocol):
    @property
    def floor(self) -> float:
        """Log-probabilities at or below it are not known, and count for nothing in a divergence."""

    def log_probabilities(self, windows: Sequence[Window], starts: range, chunk: int) -> Iterator[Array | np.ndarray]:
        """[rows, POSITIONS, vocab] for the tile at each start."""


@dataclass
class Computed:
    """A model under some roundings, as a side."""

    executor: Executor
    options: Options
    floor: float = -np.inf

    def log_probabilities(self, windows: Sequence[Window], starts: range, chunk: int) -> Iterator[Array]:
        rows = [window.tokens[:-1] for window in windows]  # a last token is only predicted
        reader = reader_of(self.executor, windows, self.options)
        for offset, finished in reader.read(rows, self.options, chunk, final=True):
            for start in (start for start in starts if offset <= start < offset + chunk):
                tile = self.executor.window(finished.stream, finished.span, start - offset, POSITIONS)
                yield _log_softmax(self.executor.logits(*tile, self.options))


class Measures(NamedTuple):
    """Of each side, at each scored token of a window. `kl` is the divergence of that side from the first."""

    loss: Float[np.ndarray, "sides tokens"]
    kl: Float[np.ndarray, "sides tokens"]
    top: Float[np.ndarray, "sides tokens"]  # the likeliest token


def measure(sides: Sequence[Side], windows: Iterable[Window], batch: int | None = None) -> Iterator[Measures]:
    """Runs the sides in step, so that only one tile of each is ever held."""
    runs = [side for side in sides if isinstance(side, Computed)]
    executor = max((run.executor for run in runs), key=chunk_length)
    longest, chunk = runs[0].options.context - 1, chunk_length(executor)
    most = max(1, tiles().logit_elements // (POSITIONS * executor.spec.vocab))
    for rows in batched(executor, windows, longest, batch, length=Window.read, most=most):
        first, end = min(row.predicting.start for row in rows), max(row.predicting.stop for row in rows)
        starts = range(first // POSITIONS * POSITIONS, end, POSITIONS)
        targets = Span.of(filled([row.tokens[1:] for row in rows], executor.mesh), round_up(end, POSITIONS)).tokens
        found = np.zeros((len(Measures._fields), len(sides), *targets.shape))
        for start, *each in zip(starts, *(side.log_probabilities(rows, starts, chunk) for side in sides), strict=True):
            here = slice(start, start + POSITIONS)
            parts = [_against(each[0], other, targets[:, here], sides[0].floor) for other in each]
            found[..., here] = np.swapaxes(jax.tree.map(on_host, parts), 0, 1)
        yield from (Measures(*found[:, :, number, row.predicting]) for number, row in enumerate(rows))


# A program of its own: each side then rounds alike, and a model's divergence from itself is exactly 0.
_log_softmax = jax.jit(jax.nn.log_softmax)


@functools.partial(jax.jit, static_argnames="floor")
def _against(base: Array, other: Array, targets: Array, floor: float) -> tuple[Array, Array, Array]:
    loss = -jnp.take_along_axis(other, targets[..., None], axis=-1)[..., 0]
    return loss, divergence(base, other, floor), other.argmax(axis=-1)
