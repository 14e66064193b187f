"""Whole next-token distributions, a few positions at a time, and how far they lie from one another."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxref.evaluation.scoring import run_in_chunks
from jaxref.kernels.tiles import round_up, tiles
from jaxref.running.batching import chunk_length, default_batch, grouped
from jaxref.running.executor import Driver, Options
from jaxref.running.mesh import filled, on_host
from jaxref.text.windows import Window

POSITIONS = 64  # in a tile. It divides every chunk's length.
Group = Sequence[Sequence[Window]]


class Tile(NamedTuple):
    """The positions from `start` on, in each row of one batch of a group."""

    batch: int
    start: int


class Side(Protocol):
    @property
    def floor(self) -> float:
        """Log-probabilities at or below it are not known, and count for nothing in a divergence."""

    def log_probabilities(self, group: Group, wanted: Sequence[Tile], chunk: int) -> Iterator[Array | np.ndarray]:
        """[rows, POSITIONS, vocab] for each tile."""


@dataclass(frozen=True)
class Computed:
    """A model under some roundings, as a side."""

    driver: Driver
    options: Options
    floor: float = -np.inf

    def log_probabilities(self, group: Group, wanted: Sequence[Tile], chunk: int) -> Iterator[Array]:
        inputs = [[window.tokens[:-1] for window in windows] for windows in group]
        for first, passes in run_in_chunks(self.driver, inputs, self.options, chunk):
            for batch, start in (tile for tile in wanted if first <= tile.start < first + chunk):
                stream = _positions_of(passes[batch].stream, np.int32(start - first))
                yield _log_softmax(self.driver.logits(stream, np.full(len(stream), start, np.int32), self.options))


class Measures(NamedTuple):
    """Of each side, at each scored token of a window. `kl` is the divergence of that side from the first."""

    loss: Float[np.ndarray, "sides tokens"]
    kl: Float[np.ndarray, "sides tokens"]
    top: Float[np.ndarray, "sides tokens"]  # the likeliest token


def tiles_of(group: Group) -> list[Tile]:
    """The tiles that predict some scored token, in order of time."""
    return sorted(
        (
            Tile(batch, start)
            for batch, windows in enumerate(group)
            for start in range(
                min(window.predicting.start for window in windows) // POSITIONS * POSITIONS,
                max(window.predicting.stop for window in windows),
                POSITIONS,
            )
        ),
        key=lambda tile: tile.start,
    )


def measure(sides: Sequence[Side], windows: Iterable[Window], batch: int | None = None) -> Iterator[Measures]:
    """Runs the sides in step, so that only one tile of each is ever held."""
    runs = [side for side in sides if isinstance(side, Computed)]
    driver = max((run.driver for run in runs), key=chunk_length)
    longest, chunk = runs[0].options.context - 1, chunk_length(driver)
    most = max(1, tiles().logit_elements // (POSITIONS * driver.spec.vocab))
    for group in grouped(driver, windows, longest, batch or min(default_batch(driver, longest), most)):
        wanted, targets = tiles_of(group), [_targets(driver, rows) for rows in group]
        found = [np.zeros((len(Measures._fields), len(sides), *each.shape)) for each in targets]
        for tile, *each in zip(wanted, *(side.log_probabilities(group, wanted, chunk) for side in sides), strict=True):
            here = slice(tile.start, tile.start + POSITIONS)
            parts = [_against(each[0], other, targets[tile.batch][:, here], sides[0].floor) for other in each]
            found[tile.batch][..., here] = np.swapaxes(jax.tree.map(on_host, parts), 0, 1)
        for rows, values in zip(group, found, strict=True):
            yield from (Measures(*values[:, :, row, window.predicting]) for row, window in enumerate(rows))


def _targets(driver: Driver, windows: Sequence[Window]) -> np.ndarray:
    rows = filled(driver, [window.tokens[1:] for window in windows])
    time = round_up(max(map(len, rows)), POSITIONS)
    return np.stack([np.pad(row, (0, time - len(row))) for row in rows])


@jax.jit
def _positions_of(stream: Array, start: Array) -> Array:
    padded = jnp.pad(stream, [(0, 0), (0, -stream.shape[1] % POSITIONS), (0, 0)])
    return lax.dynamic_slice_in_dim(padded, start, POSITIONS, axis=1)


# A program of its own: each side then rounds alike, and a model's divergence from itself is exactly 0.
_log_softmax = jax.jit(jax.nn.log_softmax)


@functools.partial(jax.jit, static_argnames="floor")
def _against(base: Array, other: Array, targets: Array, floor: float) -> tuple[Array, Array, Array]:
    loss = -jnp.take_along_axis(other, targets[..., None], axis=-1)[..., 0]
    divergence = jnp.where(base <= floor, 0, jnp.exp(base) * (base - other)).sum(axis=-1)
    return loss, divergence, other.argmax(axis=-1)
