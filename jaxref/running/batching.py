"""How many rows go through a model at once."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from jaxref.kernels.tiles import bucket, tiles
from jaxref.running.budget import room_for_rows, rows_that_fit
from jaxref.running.executor import Executor
from jaxref.running.mesh import size_of
from jaxref.running.options import Options

# Each pass reads a streamed model again, so it takes more tokens: of one row, and of all.
STREAMED_CHUNK, STREAMED_TOKENS = 2048, 8192
TURNS, STREAM_COPIES = 4, 3  # times as many where rows take turns, and the copies of a stream that exist then

Row = TypeVar("Row")


def chunk_length(executor: Executor) -> int:
    """Longer rows are run in chunks of this length, through a state."""
    return max(tiles().chunk, STREAMED_CHUNK) if executor.streams else tiles().chunk


def default_batch(executor: Executor, longest: int, options: Options | None = None) -> int:
    """With the `options` of a pass of which little is kept, a streamed model's rows can take turns."""
    chunk, tokens = chunk_length(executor), STREAMED_TOKENS * executor.streams
    together = rows_that_fit(executor.spec, min(longest, chunk), longest if longest > chunk else 0, tokens)
    if not (options and executor.takes_turns(options) and longest <= chunk):
        return together
    stream_bytes = STREAM_COPIES * 8 * executor.spec.width * executor.spec.streams
    tokens = min(TURNS * max(tiles().tokens, tokens), room_for_rows() // stream_bytes)
    return max(together, tokens // bucket(longest))


def batched(
    executor: Executor,
    rows: Iterable[Row],
    longest: int,
    batch: int | None = None,
    *,
    length: Callable[[Row], int] = lambda row: 0,
    most: int = sys.maxsize,
    options: Options | None = None,
) -> Iterator[list[Row]]:
    """Rows in batches of `batch` a device, or else of what fits, up to `most`. Fewer fit if a `length` is longer."""

    @functools.cache
    def size(tokens: int) -> int:
        return (batch or min(default_batch(executor, tokens, options), most)) * size_of(executor.mesh)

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
