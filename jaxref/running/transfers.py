"""Brings results to the host as NumPy arrays of the caller's own, copying them as seldom as possible."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

MOST_PINNED_BYTES = 8 << 30  # for one call's results, since the system cannot page them out
MOST_JOINED_BYTES = 1 << 27  # below which starting each copy costs more than making it
PARCELS_UNDER_WAY = 2


class _Lender:
    """Lets NumPy write to the buffer of an array that nothing else refers to, and keeps that array alive.

    JAX cannot give a buffer up: NumPy's view is read-only, through DLPack too. A copy would double a model's gradients.
    """

    def __init__(self, array: Array) -> None:
        self._kept = array, (view := np.asarray(array))
        self.__array_interface__: dict[str, Any] = view.__array_interface__ | {"data": (view.ctypes.data, False)}


class Parcel(NamedTuple):
    """Arrays on their way. Where there is one part for many shapes, it holds them all, end to end."""

    parts: list[Array]
    shapes: dict[Any, tuple[int, ...]]

    def opened(self) -> dict[Any, np.ndarray]:
        parts = list(map(_on_host, self.parts))
        if len(parts) < len(self.shapes):
            parts = np.split(parts[0], np.cumsum(list(map(math.prod, self.shapes.values())))[:-1])
        return {name: part.reshape(shape) for part, (name, shape) in zip(parts, self.shapes.items(), strict=True)}


class CopiesToHost:
    """Copies arrays of one type while the device goes on computing, and hands each to `collect` under its key.

    A GPU writes to pinned memory directly, tens of times faster than to ordinary pages.
    """

    def __init__(self, collect: Callable[[Any, np.ndarray], None]) -> None:
        self._collect, self._room = collect, MOST_PINNED_BYTES
        self._waiting, self._waiting_bytes, self._parcels = dict[Any, Array](), 0, deque[Parcel]()

    def send(self, arrays: Mapping[Any, Array]) -> None:
        """The caller gives them up."""
        size = sum(array.nbytes for array in arrays.values())
        if self._waiting_bytes + size > MOST_JOINED_BYTES:
            self._start()
        self._waiting |= arrays
        self._waiting_bytes += size
        self._settle(PARCELS_UNDER_WAY)

    def finish(self) -> None:
        self._start()
        self._settle(0)

    def _start(self) -> None:
        if not (parts := list(self._waiting.values())):
            return
        if (device := next(iter(parts[0].devices()))).platform == "gpu" and self._waiting_bytes <= self._room:
            self._room -= self._waiting_bytes
            pinned = jax.sharding.SingleDeviceSharding(device, memory_kind="pinned_host")
            parts = jax.device_put([_joined(parts)] if self._waiting_bytes <= MOST_JOINED_BYTES else parts, pinned)
        else:
            jax.copy_to_host_async(parts)
        self._parcels.append(Parcel(parts, {key: array.shape for key, array in self._waiting.items()}))
        self._waiting, self._waiting_bytes = {}, 0

    def _settle(self, pending: int) -> None:
        while len(self._parcels) > pending:
            for key, array in self._parcels.popleft().opened().items():
                self._collect(key, array)


@jax.jit
def _joined(arrays: list[Array]) -> Array:
    return jnp.concatenate([array.ravel() for array in arrays])


def _on_host(array: Array) -> np.ndarray:
    there = array.sharding.memory_kind == "pinned_host" or next(iter(array.devices())).platform == "cpu"
    return np.asarray(_Lender(array)) if there else np.array(array)
