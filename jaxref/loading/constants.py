"""Fills a spec with the small tensors that are constants of the computation, such as rope's divisors."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.architectures.names import CONSTANTS
from jaxref.checkpoint.source import Source
from jaxref.errors import CheckpointError
from jaxref.layers.declaration import Constant, with_each
from jaxref.loading.layout import layer_prefix, require_tensor
from jaxref.spec import Place, Spec


def with_constants(
    spec: Spec, source: Source, values_of: Callable[[Place, str, Constant], np.ndarray] | None = None
) -> tuple[Spec, dict[str, np.ndarray]]:
    """The spec with its constants in it, and their tensors. They come from `values_of`, or else from the source."""
    values_of, found = values_of or (lambda _, *wanted: _stored(source, *wanted)), dict[str, np.ndarray]()

    def read(layer: Place, constant: Constant) -> np.ndarray | None:
        if not (places := CONSTANTS[spec.format].get(constant.role)):
            return None
        names = [place.name if place.outside else layer_prefix(spec, source, layer) + place.name for place in places]
        name = next((name for name in names if name in source.tensors), names[0])
        if name not in found:
            shape = (spec.vocab,) * constant.by_token + constant.shape
            found[name] = values_of(layer, name, constant._replace(shape=shape))
        return found[name]

    def filled(layer: Place, part: Any) -> Any:
        return part.with_constants(functools.partial(read, layer)) if hasattr(part, "with_constants") else part

    def blocks_of(tower: str | None) -> tuple[Any, ...]:
        return tuple(with_each(spec.part(place), functools.partial(filled, place)) for place in spec.places(tower))

    # A tower that is stored in its own way got its constants from its own tensors.
    towers = tuple(tower if tower.stored_as else replace(tower, blocks=blocks_of(tower.name)) for tower in spec.towers)
    return replace(spec, blocks=blocks_of(None), towers=towers), found


def _stored(source: Source, name: str, constant: Constant) -> np.ndarray:
    require_tensor(source, name, constant.shape, *[("I32", "I64")] * constant.whole)
    values = source.read(name) if constant.whole else source.values(name)
    if not np.all(np.isfinite(values) & (values >= constant.least) & (values <= constant.most)):
        bounded = constant.most < math.inf
        wanted = f"numbers from {constant.least} to {constant.most}" if bounded else "positive numbers"
        raise CheckpointError(f"the tensor {name!r} should hold {wanted}")
    return values
