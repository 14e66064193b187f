"""Which devices a run uses, and the type that it computes in."""

import contextlib
import itertools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxref.errors import InputError, UnsupportedError
from jaxref.kernels.precision import compute_dtype
from jaxref.kernels.residues import choice
from jaxref.loading.checkpoint import Checkpoint
from jaxref.model import Model
from jaxref.running.budget import fits, model_bytes
from jaxref.running.executor import Executor
from jaxref.running.mesh import mesh_of


@dataclass(frozen=True)
class Devices:
    """`count` devices of each host, or all of them."""

    count: int | None = None
    shard_weights: bool = False

    def executor(self, weights: Model | Checkpoint, budget: int | None = None) -> Executor:
        """A model that is over its budget streams through one device, unless many were asked for."""
        devices, asked = self._chosen(), self.count is not None or self.shard_weights or jax.process_count() > 1
        if isinstance(weights, Model):
            if asked and len(devices) > 1:
                raise InputError("a Model is already on one device: to use several, name its checkpoint")
            devices = devices[:1]
        elif not asked and not fits(weights, budget):
            devices = devices[:1]
        elif len(devices) > 1 and budget is not None:
            size = model_bytes(weights.layout, weights.source)
            if (share := -(-size // len(devices)) if self.shard_weights else size) > budget:
                raise InputError(
                    f"each of {len(devices)} devices would hold {share} bytes of weights, and --cache-budget is "
                    f"{budget}: {'raise it' if self.shard_weights else 'add --shard-weights'}, "
                    "or stream the model through one device with --devices 1"
                )
        return Executor(weights, mesh_of(devices), shard=self.shard_weights, budget=budget)

    def _chosen(self) -> list[Any]:
        ordered = sorted(jax.devices(), key=lambda device: device.process_index)
        hosts = [list(own) for _, own in itertools.groupby(ordered, lambda device: device.process_index)]
        most = min(map(len, hosts))
        if self.count is not None and not 1 <= self.count <= most:
            raise InputError(f"--devices must be from 1 to the {most} that JAX sees on a host, not {self.count}")
        return [device for own in hosts for device in own[: self.count]]


ONE_DEVICE = Devices(1)


def choose_dtype(name: str | None) -> np.dtype:
    """By default float64, but not on a TPU, which only imitates it."""
    on_tpu = jax.default_backend() == "tpu"
    with jax.enable_x64(True):
        dtype = compute_dtype(name or ("float32" if on_tpu else "float64"))
    if on_tpu and dtype == np.float64 and choice.asked() == "native":
        raise UnsupportedError("a TPU has no float64 products of its own: use --product residues, or float32")
    return dtype


def computing_in(dtype: np.dtype) -> contextlib.AbstractContextManager:
    """Under x64 even a float32 program holds float64 scalars, which a TPU would have to imitate."""
    return jax.enable_x64(bool(dtype == np.float64))
