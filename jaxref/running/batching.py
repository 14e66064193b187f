"""How many rows go through a model at once."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import jax

from jaxref.hooks.sites import Holds
from jaxref.kernels.tiles import bucket, tiles
from jaxref.running.budget import SHARE_OF_MEMORY
from jaxref.running.executor import Executor
from jaxref.running.mesh import size_of
from jaxref.spec import Spec
from jaxref.state import state_shapes

# Each pass reads a streamed model again, so it takes more tokens: of one row, and of all.
STREAMED_CHUNK, STREAMED_TOKENS = 2048, 8192
HOST_BATCH_BYTES = 1 << 30  # for the rows of one batch, on a device that does not tell its size

Row = TypeVar("Row")


def chunk_length(executor: Executor) -> int:
    """Longer rows are run in chunks of this length, through a state."""
    return max(tiles().chunk, STREAMED_CHUNK) if executor.streams else tiles().chunk


def state_elements(spec: Spec, capacity: int) -> int:
    return sum(math.prod(shape) for block in state_shapes(spec, 1, capacity) for shape in block)


def activation_elements(spec: Spec, tokens: int) -> int:
    """An estimate: the output of every projection of the widest block, twice over."""

    def outputs(layer: int) -> int:
        products = (site for site in spec.sites_of(layer).values() if site.holds is Holds.PRODUCT)
        return sum(math.prod(size or 1 for _, size in site.axes) for site in products)

    return 2 * tokens * max(map(outputs, range(spec.layers)))


def rows_that_fit(spec: Spec, time: int, capacity: int = 0, tokens: int = 0) -> int:
    """For one device: enough rows of `time` tokens to keep it busy, or to make `tokens`, if they fit by the weights.

    It goes by the device's size and not by what is free, so that every host reaches the same number.
    """
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    room = (1 - SHARE_OF_MEMORY) / 2 * limit if limit else HOST_BATCH_BYTES
    row_bytes = 8 * (activation_elements(spec, bucket(time)) + state_elements(spec, capacity))
    return max(1, min(max(tiles().tokens, tokens) // bucket(time), int(room // row_bytes)))


def default_batch(executor: Executor, longest: int) -> int:
    chunk, tokens = chunk_length(executor), STREAMED_TOKENS * executor.streams
    return rows_that_fit(executor.spec, min(longest, chunk), longest if longest > chunk else 0, tokens)


def batched(
    executor: Executor,
    rows: Iterable[Row],
    longest: int,
    batch: int | None = None,
    *,
    length: Callable[[Row], int] = lambda row: 0,
    most: int = sys.maxsize,
) -> Iterator[list[Row]]:
    """Rows in batches of `batch` a device, or else of what fits, up to `most`. Fewer fit if a `length` is longer."""

    @functools.cache
    def size(tokens: int) -> int:
        return (batch or min(default_batch(executor, tokens), most)) * size_of(executor.mesh)

    held: list[Row] = []
    room = sys.maxsize
    for row in rows:
        fitting = size(bucket(length(row)) if length(row) > longest else longest)
        if len(held) >= fitting:
            yield held
            held, room = [], sys.maxsize
        held.append(row)
        if len(held) == (room := min(room, fitting)):
            yield held
            held, room = [], sys.maxsize
    if held:
        yield held
