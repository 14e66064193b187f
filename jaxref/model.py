"""A model in memory: its weights as a pytree, and its spec."""

import copy
import difflib
import fnmatch
import functools
import html
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero

from jaxref.boundary.display import as_html
from jaxref.checkpoint.source import Source
from jaxref.errors import InputError
from jaxref.kernels.precision import compute_dtype, in_x64
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.layout import Layout, check_tied_copy
from jaxref.loading.origin import Origin
from jaxref.loading.placement import read_weights
from jaxref.loading.vision import UnreadTower, tower_of
from jaxref.spec import ENDS, VISION, Place, Spec, TowerLayer
from jaxref.text.tokenizer import Tokenizer
from jaxref.weights.matrix import Matrix, Weights

Patterns = str | Iterable[str]
Key = tuple[Place, str]  # of a weight, with its role


class Model(struct.PyTreeNode):
    """A model in memory, for the pure functions. It is a pytree whose leaves are the weights, at their stored size.

    Make one with `jaxref.load` or `Model.from_source`. A weight's *role* is its name in jaxref, such as "query", and is
    the same in every family and format.

    Attributes:
        spec: The model's description. It is static under `jit`.
        layout: Where each weight lies in the checkpoint's tensors. It is static too.
        outer: The weights of the embedding and the head, by role.
        blocks: Each layer's weights, by role.
        float32_asked: Whether its float32 weights were asked for, and so may have float32 gradients. It is static.
        towers: The weights of each layer of `spec.towers`, by its place, and after `with_vision` of that tower too.
        unread_tower: Reads the vision tower from the files when an image needs it. It has no leaves.
        origin: The files that it came from. It is static, and two are equal if they have the same tokenizer.
    """

    spec: Spec = struct.field(pytree_node=False)
    layout: Layout = struct.field(pytree_node=False)
    outer: Weights
    blocks: tuple[Weights, ...]
    float32_asked: bool = struct.field(pytree_node=False, default=False)
    towers: dict[TowerLayer, Weights] = struct.field(default_factory=dict)
    origin: Origin = struct.field(pytree_node=False, default_factory=Origin)
    unread_tower: UnreadTower | None = None

    @classmethod
    def from_source(cls, spec: Spec, source: Source) -> "Model":
        """Reads every weight of a source into a Model.

        Args:
            spec: The model's description, as from `jaxref.open`.
            source: Its tensors, from `jaxref.open`, a `MemorySource` or a `Source` of your own.
        """
        return read_model(Checkpoint.of(spec, source))

    def __repr__(self) -> str:
        return f"Model({self.spec})"

    @property
    def config(self) -> dict[str, Any]:
        """A copy of its `config.json` or its GGUF metadata, after any overrides. It is empty after `from_source`."""
        return copy.deepcopy(self.origin.settings)

    @property
    def tokenizer(self) -> Tokenizer:
        """Its tokenizer, which is built when it is first asked for."""
        return self.origin.tokenizer

    @property
    def head_matrix(self) -> Matrix:
        """The matrix that makes the logits, [vocab, width]. If the head is tied, this is the embedding."""
        return self.outer[self.spec.head.role]

    def weights_of(self, layer: Place) -> Weights:
        """Gives one layer's weights by role, as they are stored.

        Args:
            layer: The layer's number, or None for the embedding and the head.
        """
        if isinstance(layer, TowerLayer):
            return self.towers[layer]
        return self.outer if layer is None else self.blocks[layer]

    def with_vision(self) -> "Model":
        """Gives the model with its vision tower among its weights, where `parameters`, `jit` and `grad` find it.

        Otherwise a model holds no weight of the tower, and reads them from its files when the first image comes.
        """
        tower_of(self.spec)
        if TowerLayer(VISION, ENDS) in self.towers:
            return self
        unread = self.unread_tower or UnreadTower()
        layout = replace(self.layout, towers=self.layout.towers | unread.layout)
        return self.replace(layout=layout, towers=self.towers | {at: unread[at] for at in unread.layout})

    def parameters(
        self, pattern: Patterns = "*", dtype: Any = np.float64, *, as_stored: bool = False
    ) -> dict[str, Array]:
        """Takes weights out as a dict of decoded arrays, to differentiate or to train with optax.

        They are the weights that the model computes with: a skill, its masks and an adapter are all merged in.

        Args:
            pattern: A shell-style pattern, or a list of them. Each is matched against the checkpoint's tensor names,
                and if none fits, against the roles.
            dtype: float64, which needs x64 mode, or float32.
            as_stored: Use the checkpoint's names and layouts, so that what `jaxref.grads` returns can be applied.

        Returns:
            The arrays, by default under their layer and role, such as "3.query". `with_parameters` puts them back.
        """
        dtype = compute_dtype(dtype)
        model, (chosen, wanted) = refusing_rounded_gradients(self, dtype), self._chosen(pattern, as_stored)
        if not as_stored:
            # Copies, so that a training step can donate them, and the model keep its own.
            return {_label((at, role)): merged(model.weights_of(at)[role], dtype).copy() for at, role in chosen}
        tensors: dict[str, np.ndarray] = {}
        for layer, role in chosen:
            self.layout.of(layer)[role].write(np.asarray(merged(model.weights_of(layer)[role], dtype)), tensors)
        return {name: jnp.asarray(tensor) for name, tensor in tensors.items() if name in wanted}

    def _chosen(self, pattern: Patterns, whole_tensors: bool) -> tuple[list[Key], set[str]]:
        """The weights that match, and the tensors that do."""
        patterns = [pattern] if isinstance(pattern, str) else list(pattern)
        labels, names = self._labels(), [name for _, _, at in self.layout for name in at.names]
        by_role = {each: fnmatch.filter(labels, each) for each in patterns if not fnmatch.filter(names, each)}
        keys = {labels[label] for found in by_role.values() for label in found}
        wanted = matching_names(self.layout, [each for each in patterns if not by_role.get(each)])
        if whole_tensors:
            wanted.update(name for layer, role in keys for name in self.layout.of(layer)[role].names)
        chosen = [(layer, role) for layer, role, at in self.layout if (layer, role) in keys or wanted & set(at.names)]
        return chosen, wanted

    @in_x64  # or a checkpoint's tensors would be narrowed as they are joined
    def with_parameters(self, parameters: Mapping[str, Array]) -> "Model":
        """Gives the model with some weights replaced. It is safe under `jit` and `grad`.

        An array stands for the whole weight, so an adapter adds nothing more to it.

        Args:
            parameters: Arrays in the shapes that `Model.parameters` gives. A key is a layer and role, such as
                "3.query", or a tensor's name in the checkpoint.
        """
        labels, changed = self._labels(), dict[Key, Matrix | Array]()
        shapes = {
            name: shape for _, _, at in self.layout for name, shape in zip(at.names, at.stored_shapes, strict=True)
        }
        shapes |= {label: self.layout.of(layer)[role].shape for label, (layer, role) in labels.items()}
        for key, values in parameters.items():
            if key not in shapes:
                nearest = ", ".join(map(repr, difflib.get_close_matches(str(key), shapes, 3, 0)))
                raise InputError(f"the model has no parameter {key!r}; the nearest are {nearest}")
            if values.shape != shapes[key]:
                raise InputError(f"the parameter {key!r} has the shape {shapes[key]}, not {values.shape}")
        for layer, role, at in self.layout:
            weight, label = self.weights_of(layer)[role], _label((layer, role))
            named = [name for name in at.names if name in parameters and name not in labels]
            if named and label in parameters:
                raise InputError(f"{label!r} and {named[0]!r} are the same weight: give it once")
            if named:
                dtype = np.result_type(np.float32, *(parameters[name].dtype for name in named))
                changed[layer, role] = _replaced(
                    weight, at.joined(parameters, functools.partial(merged, weight, dtype))
                )
            elif label in parameters:
                changed[layer, role] = _replaced(weight, parameters[label])
        traces_float32 = any(isinstance(each, Tracer) and each.dtype == np.float32 for each in parameters.values())
        return self._with_weights(changed, traces_float32)

    def _with_weights(self, changed: Mapping[Key, Matrix | Array], float32_asked: bool = False) -> "Model":
        def part(at: Place) -> Weights:
            return {role: changed.get((at, role), weight) for role, weight in self.weights_of(at).items()}

        return self._with_parts(part).replace(float32_asked=self.float32_asked or float32_asked)

    def _with_parts(self, part: Callable[[Place], Weights]) -> "Model":
        outer, blocks = part(None), tuple(map(part, self.spec.places()))
        return self.replace(outer=outer, blocks=blocks, towers={at: part(at) for at in self.layout.towers})

    def _labels(self) -> dict[str, Key]:
        return {_label((layer, role)): (layer, role) for layer, role, _ in self.layout}

    def _repr_html_(self) -> str:
        summary = f"<pre>{html.escape(str(self.spec))}</pre>"
        return summary + as_html({"outer": self.outer, "blocks": self.blocks})

    def widen(self, pattern: Patterns = "*", dtype: Any = np.float64) -> "Model":
        """Gives the model with some leaves decoded to floats. No value changes, and an adapter stays unmerged.

        JAX gives each gradient its leaf's type. So call `widen()` before you take `jax.grad` of a whole model, which
        is refused while any weight is narrower than the computation.

        Args:
            pattern: Which weights, as in `Model.parameters`.
            dtype: float64 or float32.
        """
        with jax.enable_x64(True):
            dtype = compute_dtype(dtype)
            model, changed = refusing_rounded_gradients(self, dtype), dict[Key, Matrix | Array]()
            for layer, role in self._chosen(pattern, whole_tensors=False)[0]:
                weight = model.weights_of(layer)[role]
                changed[layer, role] = _map_values(
                    lambda leaf: leaf.astype(dtype), with_values(weight, widened(weight, dtype))
                )
            return model._with_weights(changed, dtype == np.float32)


@in_x64  # or float64 weights would be narrowed on their way to the device
def read_model(checkpoint: Checkpoint, place: Callable[[Weights], Weights] = jax.device_put) -> Model:
    layout, source = checkpoint.layout, checkpoint.source
    check_tied_copy(layout, source)
    empty = Model(checkpoint.spec, layout, {}, (), origin=checkpoint.origin, unread_tower=checkpoint.unread_tower)
    return empty._with_parts(lambda at: place(read_weights(layout.of(at), source)))


def matching_names(layout: Layout, pattern: Patterns) -> set[str]:
    """Tensor names by shell-style patterns. A pattern that matches nothing is a mistake."""
    names = [name for _, _, placement in layout for name in placement.names]
    matched: set[str] = set()
    for each in [pattern] if isinstance(pattern, str) else pattern:
        if not (found := fnmatch.filter(names, each)):
            raise InputError(
                f"no tensor matches {each!r}. Patterns cover whole names, as '*.{names[-1].split('.', 3)[-1]}' does"
                + ". A vision tower's are there only after model.with_vision()" * ("vis" in each)
            )
        matched.update(found)
    return matched


def select(layout: Layout, pattern: Patterns) -> list[Key]:
    """The weights that hold any part of the matching tensors."""
    names = matching_names(layout, pattern)
    return [(layer, role) for layer, role, placement in layout if not names.isdisjoint(placement.names)]


def refusing_rounded_gradients(model: Model, dtype: np.dtype) -> Model:
    """The same model, for a computation in `dtype`. Differentiating a weight that is stored more narrowly raises."""
    narrowest = 4 if model.float32_asked else dtype.itemsize

    def guarded(leaf: Array) -> Array:
        is_narrow = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < narrowest
        return _without_gradient(leaf) if is_narrow and isinstance(leaf, Tracer) else leaf

    if not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(model)):
        return model
    return model._with_weights(
        {(layer, role): _map_values(guarded, model.weights_of(layer)[role]) for layer, role, _ in model.layout}
    )


@jax.custom_jvp
def _without_gradient(leaf: Array) -> Array:
    return leaf


@functools.partial(_without_gradient.defjvp, symbolic_zeros=True)
def _refuse_gradient(primals: tuple[Array], tangents: tuple[Any]) -> tuple[Array, Any]:
    if isinstance(tangents[0], SymbolicZero):
        return primals[0], tangents[0]
    raise InputError(
        f"a weight is stored as {primals[0].dtype}, so JAX would round its gradient to that type. For float64 "
        "gradients, call jaxref.grads(model, tokens), or differentiate model.widen(), or only the arrays from "
        "model.parameters(pattern), which model.with_parameters puts back"
    )


def _map_values(function: Callable[[Array], Array], weight: Matrix | Array) -> Matrix | Array:
    """Over the leaves that make up a weight's value, which the scales for an engine's roundings do not."""
    if not isinstance(weight, Matrix):
        return function(weight)
    return weight.replace(data=function(weight.data), low_rank=jax.tree.map(function, weight.low_rank))


def merged(weight: Matrix | Array, dtype: np.dtype) -> Array:
    """A weight's values, with what an adapter adds."""
    low_rank = weight.low_rank if isinstance(weight, Matrix) else None
    return widened(weight, dtype) if low_rank is None else widened(weight, dtype) + low_rank.values(dtype)


def _replaced(weight: Matrix | Array, values: Array) -> Matrix | Array:
    return weight.with_values(values).replace(low_rank=None) if isinstance(weight, Matrix) else values


def widened(weight: Matrix | Array, dtype: np.dtype) -> Array:
    """A weight's stored values, without what an adapter adds. `with_values` puts them back, and keeps the adapter."""
    if not isinstance(weight, Matrix):
        return jnp.asarray(weight, dtype)
    if weight.packed and any((sharding := jax.typeof(weight.data).sharding).spec):
        # A decoder's look-ups do not say how their results lie on a caller's mesh.
        return jax.sharding.auto_axes(lambda own: own.values(dtype), out_sharding=sharding)(weight)
    return weight.values(dtype)


def with_values(weight: Matrix | Array, values: Array) -> Matrix | Array:
    return weight.with_values(values) if isinstance(weight, Matrix) else values


def _label(key: Key) -> str:
    return key[1] if key[0] is None else f"{key[0]}.{key[1]}"
