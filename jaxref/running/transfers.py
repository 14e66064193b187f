"""Brings results to the host as NumPy arrays of the caller's own, copying them as seldom as possible."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

MOST_PINNED_BYTES = 8 << 30  # for one call's results, since the system cannot page them out
MOST_JOINED_BYTES = 1 << 27  # below which starting each copy costs more than making it


class _Lender:
    """Lets NumPy write to the buffer of an array that nothing else refers to, and keeps that array alive."""

    def __init__(self, array: Array) -> None:
        self._kept = array, (view := np.asarray(array))
        self.__array_interface__: dict[str, Any] = view.__array_interface__ | {"data": (view.ctypes.data, False)}


class Parcel(NamedTuple):
    """Arrays on their way. Where there is one part for many shapes, it holds them all, end to end."""

    parts: list[Array]
    shapes: dict[str, tuple[int, ...]]

    def opened(self) -> dict[str, np.ndarray]:
        parts = list(map(_on_host, self.parts))
        if len(parts) < len(self.shapes):
            parts = np.split(parts[0], np.cumsum(list(map(math.prod, self.shapes.values())))[:-1])
        return {name: part.reshape(shape) for part, (name, shape) in zip(parts, self.shapes.items(), strict=True)}


class Homecoming:
    """A GPU writes to pinned memory directly, tens of times faster than to ordinary pages, and while it computes."""

    def __init__(self) -> None:
        self._room = MOST_PINNED_BYTES

    def start(self, arrays: Mapping[str, Array]) -> Parcel:
        """Begins to copy arrays of one type. The caller gives them up."""
        parts, size = list(arrays.values()), sum(array.nbytes for array in arrays.values())
        if parts and (device := next(iter(parts[0].devices()))).platform == "gpu" and size <= self._room:
            self._room -= size
            pinned = jax.sharding.SingleDeviceSharding(device, memory_kind="pinned_host")
            parts = jax.device_put([_joined(parts)] if size <= MOST_JOINED_BYTES else parts, pinned)
        else:
            jax.copy_to_host_async(parts)
        return Parcel(parts, {name: array.shape for name, array in arrays.items()})


@jax.jit
def _joined(arrays: list[Array]) -> Array:
    return jnp.concatenate([array.ravel() for array in arrays])


def _on_host(array: Array) -> np.ndarray:
    there = array.sharding.memory_kind == "pinned_host" or next(iter(array.devices())).platform == "cpu"
    return np.asarray(_Lender(array)) if there else np.array(array)
