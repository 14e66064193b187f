"""A model's weights on a caller's mesh: where to put them, and how the programs then share the work."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.core import Tracer
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxref.boundary.meshes import Axes, current_caller, is_split, split_along
from jaxref.errors import InputError
from jaxref.hooks.patches import Capturer
from jaxref.hooks.scope import Hook
from jaxref.layers.declaration import Weight
from jaxref.model import Model
from jaxref.running.mesh import Held, Split, stored
from jaxref.weights.matrix import Matrix


def shardings(
    model: Model, mesh: Mesh | AbstractMesh, *, weights: str | Sequence[str] = (), experts: str | Sequence[str] = ()
) -> Model:
    """Says where each weight goes on a mesh, for `jax.device_put`. By default every device holds the whole model.

    The arrays of `Model.parameters`, their gradients and an optimiser's moments then lie as the weights do.

    Args:
        model: From `jaxref.load` or `jaxref.init`.
        mesh: As from `jax.make_mesh`.
        weights: The mesh's axis, or axes, along which to split every matrix, for a fully sharded run. Its rows are
            split, or else its columns. Vectors stay whole, and so does a matrix that the devices cannot divide evenly.
        experts: The axis, or axes, along which to deal out the experts, for an expert-parallel run. Tokens then go to
            their experts' devices.

    Returns:
        A tree like the model, with a `NamedSharding` for each array.

    Examples:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("data",))
        >>> model = jax.device_put(model, jaxref.shardings(model, mesh, weights="data"))
    """
    if not isinstance(model, Model):
        raise InputError(f"shardings needs a Model, as from jaxref.load; got a {type(model).__name__}")
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise InputError(f"shardings needs a mesh, as from jax.make_mesh; got a {type(mesh).__name__}")
    of_weight = functools.partial(_sharded, mesh, _axes("weights", weights, mesh), _axes("experts", experts, mesh))
    return model._with_parts(
        lambda at: {role: of_weight(model.spec.weights_of(at)[role], own) for role, own in model.weights_of(at).items()}
    )


def _axes(name: str, given: Any, mesh: Mesh | AbstractMesh) -> Axes:
    axes = tuple(given) if isinstance(given, list | tuple) else () if given is None else (given,)
    if not all(axis in mesh.axis_names and axes.count(axis) == 1 for axis in axes):
        raise InputError(f"{name} must name different axes of the mesh, which has {mesh.axis_names}; got {given!r}")
    return axes


def _sharded(mesh: Mesh | AbstractMesh, weights: Axes, experts: Axes, declared: Weight, weight: Any) -> Any:
    stack: list[Axes] = []
    if _is_stack(declared):
        if declared.shape[0] % (devices := _devices(mesh, experts)):
            raise InputError(f"{declared.shape[0]} experts cannot be dealt out evenly to {devices} devices")
        stack, weights = [experts], tuple(axis for axis in weights if axis not in experts)
    placed = jax.tree.map(lambda _: NamedSharding(mesh, PartitionSpec(*stack)), weight)
    if isinstance(weight, Matrix):
        sizes = weight.shape[len(stack) : -1 if weight.packed else None]  # a packed row is decoded whole
        for axis in (axis for axis, size in enumerate(sizes) if size % _devices(mesh, weights) == 0):
            return placed.replace(data=NamedSharding(mesh, PartitionSpec(*stack, *[None] * axis, weights)))
    return placed


def _is_stack(declared: Weight) -> bool:
    return declared.axes[0] == "experts"


def _devices(mesh: Mesh | AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def unsplit(model: Model) -> Model:
    """For work that takes no part in a caller's mesh, such as an evaluation."""
    leaves = jax.tree.leaves(model)
    if any(isinstance(leaf, Tracer) for leaf in leaves) or not any(map(is_split, leaves)):
        return model
    return jax.device_put(jax.device_get(model))


def require_whole(model: Model) -> None:
    """Under a caller's `shard_map`, part of a weight has a shape that could happen to work."""
    if (caller := current_caller()) is None or not caller.mesh.manual_axes:
        return
    for at, role, placement in model.layout:
        weight = model.weights_of(at)[role]
        if (shape := (weight if getattr(weight, "packed", False) else stored(weight)).shape) != placement.shape:
            raise InputError(
                f"this device has only {shape} of the weight {role!r}, which is {placement.shape}. Under shard_map the "
                "model must be whole: give it P() in in_specs, or call jaxref outside the shard_map"
            )


def callers_split(common: Any, rows: Any) -> Split | None:
    """How a program is to run on the explicit axes of a caller's mesh. None leaves that to the compiler."""
    caller = current_caller()
    if caller is None or caller.mesh.manual_axes:
        return None
    model = next((each for each in caller.arguments if isinstance(each, Model)), None)
    batches = {leaf.shape[:1] for leaf in jax.tree.leaves(rows)}
    if model is None or len(batches) != 1 or math.prod(*batches) % _devices(caller.mesh, caller.rows):
        return None
    nodes = jax.tree.leaves(common, is_leaf=lambda node: isinstance(node, Hook))
    if any(isinstance(node, Hook) and not isinstance(node, Capturer) for node in nodes):  # it may span the batch
        return None
    weights = caller.memo.get("held") or caller.memo.setdefault("held", _held(model))
    has_work = caller.rows or any(held.experts for held in weights)
    return Split(caller.auto_mesh, caller.rows, weights) if has_work else None


def _held(model: Model) -> frozenset[Held]:
    """One entry for each role and shape. Where the weights lie otherwise than that says, the compiler moves them."""
    found = {}
    for at, role, _ in model.layout:
        weight, is_stack = model.weights_of(at)[role], _is_stack(model.spec.weights_of(at)[role])
        data = stored(weight)
        found[role, data.shape] = is_stack, [split_along(data, axis) for axis in range(data.ndim)]
    experts = max((along[0] for is_stack, along in found.values() if is_stack), default=())
    return frozenset(
        Held(*key, experts, ((), *(() if set(axes) & set(experts) else axes for axes in along[1:])))
        if is_stack
        else Held(*key, (), tuple(along))
        for key, (is_stack, along) in found.items()
    )
