"""A model in memory: its weights as a pytree, and its spec."""

import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxref.checkpoint.locate import ModelName
from jaxref.checkpoint.source import Source
from jaxref.errors import InputError
from jaxref.loading.layout import Layout, check_tied_copy
from jaxref.loading.opening import bind, open_checkpoint
from jaxref.loading.placement import read_weights
from jaxref.precision import compute_dtype, in_x64
from jaxref.spec import Spec
from jaxref.weights.matrix import Matrix, Weights

Patterns = str | Iterable[str]
# A weight's layer, or None for the embedding and the head, and its role.
Key = tuple[int | None, str]


class Model(struct.PyTreeNode):
    """The weights are leaves, at their stored size. `outer` has the embedding and the head."""

    spec: Spec = struct.field(pytree_node=False)
    layout: Layout = struct.field(pytree_node=False)
    outer: Weights
    blocks: tuple[Weights, ...]

    @classmethod
    @in_x64  # or float64 weights would be narrowed on their way to the device
    def from_source(cls, spec: Spec, source: Source) -> "Model":
        spec, layout = bind(spec, source)
        check_tied_copy(layout, source)
        outer, *blocks = (jax.device_put(read_weights(part, source)) for part in (layout.outer, *layout.blocks))
        return cls(spec, layout, outer, tuple(blocks))

    def __repr__(self) -> str:
        return f"Model({self.spec})"

    @property
    def head_matrix(self) -> Matrix:
        return self.outer[self.spec.head.role]

    def weights_of(self, layer: int | None) -> Weights:
        return self.outer if layer is None else self.blocks[layer]

    def parameters(self, pattern: Patterns = "*", dtype: Any = np.float64) -> dict[str, Array]:
        """The weights whose tensor names match, decoded, under keys such as "3.query". For training, with optax."""
        dtype = compute_dtype(dtype)
        return {_label(key): widened(self.weights_of(key[0])[key[1]], dtype) for key in select(self.layout, pattern)}

    def with_parameters(self, parameters: Mapping[str, Array]) -> "Model":
        """The model with these arrays in place of its own. The keys are those of `parameters`."""
        keys = {_label((layer, role)): (layer, role) for layer, role, _ in self.layout}
        outer, blocks = dict(self.outer), [dict(block) for block in self.blocks]
        for label, values in parameters.items():
            if label not in keys:
                raise InputError(f"the model has no parameter {label!r}; its keys look like {list(keys)[-1]!r}")
            layer, role = keys[label]
            weights = outer if layer is None else blocks[layer]
            if values.shape != weights[role].shape:
                raise InputError(f"the parameter {label!r} has the shape {weights[role].shape}, not {values.shape}")
            weights[role] = with_values(weights[role], values)
        return self.replace(outer=outer, blocks=tuple(blocks))

    def widen(self, pattern: Patterns = "*", dtype: Any = np.float64) -> "Model":
        """Makes the matching leaves float64, so that `jax.grad` gives them float64 gradients. No value changes."""
        with jax.enable_x64(True):
            return self.with_parameters(self.parameters(pattern, dtype))


def load(
    model: ModelName,
    *,
    overrides: Mapping[str, Any] | None = None,
    ignore_keys: Iterable[str] = (),
    skill: ModelName | None = None,
    adapter: ModelName | None = None,
) -> Model:
    """Reads a folder, a file or a hub id into memory. The keywords are those of `jaxref.open`.

    >>> model = jaxref.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> model.spec.layers
    30
    """
    checkpoint = open_checkpoint(model, overrides=overrides, ignore_keys=ignore_keys, skill=skill, adapter=adapter)
    return Model.from_source(checkpoint.spec, checkpoint.source)


def matching_names(layout: Layout, pattern: Patterns) -> set[str]:
    """Tensor names by shell-style patterns. A pattern that matches nothing is a mistake."""
    names = [name for _, _, placement in layout for name in placement.names]
    matched: set[str] = set()
    for each in [pattern] if isinstance(pattern, str) else pattern:
        if not (found := fnmatch.filter(names, each)):
            raise InputError(
                f"no tensor matches {each!r}. Patterns cover whole names, as '*.{names[-1].split('.', 3)[-1]}' does"
            )
        matched.update(found)
    return matched


def select(layout: Layout, pattern: Patterns) -> list[Key]:
    """The weights that hold any part of the matching tensors."""
    names = matching_names(layout, pattern)
    return [(layer, role) for layer, role, placement in layout if not names.isdisjoint(placement.names)]


def widened(weight: Matrix | Array, dtype: np.dtype) -> Array:
    return weight.values(dtype) if isinstance(weight, Matrix) else jnp.asarray(weight, dtype)


def with_values(weight: Matrix | Array, values: Array) -> Matrix | Array:
    return weight.with_values(values) if isinstance(weight, Matrix) else values


def _label(key: Key) -> str:
    return key[1] if key[0] is None else f"{key[0]}.{key[1]}"
