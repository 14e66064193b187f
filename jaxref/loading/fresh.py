"""Generates a checkpoint's tensors for a spec."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxref.architectures.registry import family_named
from jaxref.checkpoint.source import MemorySource
from jaxref.layers.declaration import Constant, Initial, Use, Weight
from jaxref.loading.constants import with_constants
from jaxref.loading.layout import lay_out
from jaxref.spec import Place, Spec

NO_TENSORS = MemorySource({})
Distribution = Callable[[Spec, Place, Weight], Initial]


def untrained(spec: Spec, place: Place, weight: Weight) -> Initial:
    return weight.initial


def varied(spec: Spec, place: Place, weight: Weight) -> Initial:
    """About the initial value, but never so close to it that the weight could be left out. The stream stays near 1."""
    least = weight.shape[-1] ** -0.5 if weight.is_matrix else 0.2 if weight.use is Use.GAIN else 0.5
    return Initial(weight.initial.mean, max(weight.initial.deviation, least))


def random_tensors(
    spec: Spec,
    seed: int | list[int] = 0,
    dtype: type = np.float32,
    distribution: Distribution = varied,
    config: Mapping[str, Any] | None = None,
) -> dict[str, np.ndarray]:
    """With the spec's `config`, the constants are those that other engines expect of it."""
    random, tensors = np.random.default_rng(seed), dict[str, np.ndarray]()
    expected = family_named(spec.family).new_constants(config, spec) if config else {}

    def constant(layer: Place, name: str, wanted: Constant) -> np.ndarray:
        if (layer, wanted.role) in expected:
            return expected[layer, wanted.role]
        if not wanted.shape:
            return np.float32(wanted.held)  # type: ignore[return-value]
        least = max(int(wanted.least), not wanted.whole)
        values = random.integers(least, int(min(wanted.most, 99)), wanted.shape, endpoint=True)
        return values if wanted.whole else values.astype(np.float32)

    spec, constants = with_constants(spec, NO_TENSORS, constant)
    for place, _, placement in lay_out(spec, NO_TENSORS, check=False):
        values = random.normal(*distribution(spec, place, placement.declared), placement.shape)
        placement.write(values.astype(dtype), tensors)
    return tensors | constants
