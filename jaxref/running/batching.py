"""How many rows go through a model at once."""

import itertools
import math
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

import jax

from jaxref.architectures.shapes import Shapes, block_shapes
from jaxref.kernels.tiles import bucket, tiles
from jaxref.running.budget import SHARE_OF_MEMORY, is_sliced
from jaxref.running.executor import Driver
from jaxref.running.mesh import device_count
from jaxref.running.streaming import Streaming
from jaxref.spec import Spec
from jaxref.state import state_shapes

STREAMED_CHUNK = 2048
STREAMED_STREAM_BYTES = 32 << 20  # of residual streams that go through a block for one reading of it
HOST_BATCH_BYTES = 1 << 30  # for the rows of one batch, on a device that does not tell its size

Row = TypeVar("Row")


def chunk_length(driver: Driver) -> int:
    """Longer rows are run in chunks of this length, through a state. Each chunk reads a streamed model again."""
    return max(tiles().chunk, STREAMED_CHUNK) if isinstance(driver, Streaming) else tiles().chunk


def state_elements(spec: Spec, capacity: int) -> int:
    return sum(math.prod(shape) for block in state_shapes(spec, 1, capacity) for shape in block)


def activation_elements(spec: Spec, tokens: int) -> int:
    """An estimate: the output of every projection of the widest block, twice over."""

    def outputs(shapes: Shapes) -> int:
        return sum(shape.axes[-2] for role, shape in shapes.items() if shape.is_matrix and not is_sliced(role))

    return 2 * tokens * max(outputs(block_shapes(block, spec.width)) for block in set(spec.blocks))


def rows_that_fit(spec: Spec, time: int, capacity: int = 0) -> int:
    """For one device: enough rows of `time` tokens to keep it busy, if they fit beside the weights.

    It goes by the device's size and not by what is free, so that every host reaches the same number.
    """
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    room = (1 - SHARE_OF_MEMORY) / 2 * limit if limit else HOST_BATCH_BYTES
    row_bytes = 8 * (activation_elements(spec, bucket(time)) + state_elements(spec, capacity))
    return max(1, min(tiles().tokens // bucket(time), int(room // row_bytes)))


def default_batch(driver: Driver, longest: int) -> int:
    chunk = chunk_length(driver)
    return rows_that_fit(driver.spec, min(longest, chunk), longest if longest > chunk else 0)


def grouped(driver: Driver, rows: Iterable[Row], longest: int, batch: int | None = None) -> Iterator[list[list[Row]]]:
    """Rows in batches of `batch` a device, and the batches in groups that go through each block together."""
    batch, batches = (batch or default_batch(driver, longest)) * device_count(driver), 1
    if isinstance(driver, Streaming) and longest <= chunk_length(driver):
        stream_bytes = 8 * driver.spec.width * driver.spec.streams * batch * bucket(longest)
        batches = max(1, STREAMED_STREAM_BYTES // stream_bytes)
    remaining = iter(rows)
    while group := list(itertools.islice(remaining, min(batch * batches, sys.maxsize))):
        yield [group[start : start + batch] for start in range(0, len(group), batch)]
