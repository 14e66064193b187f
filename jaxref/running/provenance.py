"""What every result must say of the model behind it: where it ran, what was assumed, and what was not rounded."""

import platform
from typing import Any

import jax
import jaxlib
import numpy as np

from jaxref import __version__
from jaxref.checkpoint.quantised.methods import ROUNDED, note_on
from jaxref.hooks.modes import Arithmetic
from jaxref.kernels.residues.choice import taken
from jaxref.loading.checkpoint import Checkpoint
from jaxref.model import Model
from jaxref.running.executor import Executor
from jaxref.running.mesh import size_of
from jaxref.spec import Spec
from jaxref.weights.schemes import Asks


def asks_of(weights: Model | Checkpoint) -> list[Asks | None]:
    """For each matrix, the roundings that the checkpoint asks an engine to make."""
    return [
        weights.weights_of(layer)[role].asks if isinstance(weights, Model) else at.asks(weights.source)
        for layer, role, at in weights.layout
        if at.is_matrix
    ]


def kinds_of(weights: Model | Checkpoint) -> set[str]:
    """The types in which its matrices are stored."""
    return {
        weights.weights_of(layer)[role].kind if isinstance(weights, Model) else at.kind(weights.source)
        for layer, role, at in weights.layout
        if at.is_matrix
    }


def unmade_roundings(weights: Model | Checkpoint, arithmetic: Arithmetic) -> list[str]:
    """The modes that the checkpoint asks for, and that `arithmetic` does not set to it or to its like."""
    asks = list(filter(None, asks_of(weights)))
    asked = {"activations": any(each.operand for each in asks), "kv": any(each.cache for each in asks)}
    made = [mode for mode in asked if any(word in getattr(arithmetic, mode) for word in ("checkpoint", "fp8", "fp4"))]
    return [mode for mode in asked if asked[mode] and mode not in made]


def assumptions(spec: Spec) -> list[str]:
    """The spec's notes, but for those that depend on a run's arithmetic."""
    return [note for note in spec.notes if note not in map(note_on, ROUNDED)]


def model_notes(weights: Model | Checkpoint, arithmetic: Arithmetic) -> list[str]:
    return assumptions(weights.spec) + [note_on(mode) for mode in unmade_roundings(weights, arithmetic)]


def describe(executor: Executor, arithmetic: Arithmetic, dtype: Any = np.float64) -> dict[str, Any]:
    weights, origin = executor.weights, executor.weights.origin
    return {
        "model": "a Model in memory" if isinstance(weights, Model) else origin.name,  # which may have been edited
        "skill": origin.skill,
        "adapter": origin.adapter,
        "devices": size_of(executor.mesh),
        "shard_weights": executor.shard,
        **origin.changes(),
        "family": weights.spec.family,
        "device": device_name(),
        "hosts": jax.process_count(),
        "dtype": np.dtype(dtype).name,
        "product": taken(dtype),
        **{name: str(mode) for name, mode in vars(arithmetic).items()},
        "versions": versions(),
        "notes": model_notes(weights, arithmetic),
    }


def device_name() -> str:
    device = jax.local_devices()[0]
    return device.platform if device.platform == "cpu" else f"{device.platform} ({device.device_kind})"


def versions() -> dict[str, str]:
    libraries = {"jaxref": __version__, "jax": jax.__version__, "jaxlib": jaxlib.__version__, "numpy": np.__version__}
    return libraries | {"python": platform.python_version()}
