"""Generates a checkpoint's tensors for a spec."""

import numpy as np

from jaxref.checkpoint.source import MemorySource
from jaxref.layers.declaration import Constant, Use, Weight
from jaxref.loading.constants import with_constants
from jaxref.loading.layout import lay_out
from jaxref.spec import Spec

NO_TENSORS = MemorySource({})


def random_tensors(spec: Spec, seed: int = 0, dtype: type = np.float32) -> dict[str, np.ndarray]:
    """Of sizes that keep the stream near 1, so that no softmax saturates and every weight matters."""
    random, tensors = np.random.default_rng(seed), dict[str, np.ndarray]()

    def constant(name: str, wanted: Constant) -> np.ndarray:
        least = max(int(wanted.least), not wanted.whole)
        values = random.integers(least, int(min(wanted.most, 99)), wanted.shape, endpoint=True)
        return values if wanted.whole else values.astype(np.float32)

    spec, constants = with_constants(spec, NO_TENSORS, constant)
    for _, _, placement in lay_out(spec, NO_TENSORS, check=False):
        placement.write(_values(placement.declared, random).astype(dtype), tensors)
    return tensors | constants


def _values(weight: Weight, random: np.random.Generator) -> np.ndarray:
    """About the weight's initial value, but never so close to it that the weight could be left out."""
    least = weight.shape[-1] ** -0.5 if weight.is_matrix else 0.2 if weight.use is Use.GAIN else 0.5
    return random.normal(weight.initial.mean, max(weight.initial.deviation, least), weight.shape)
