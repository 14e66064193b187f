"""The backward pass: `jax.vjp` over the forward pass's own blocks, one at a time, so that equal layers compile once."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Float, Int

from jaxref.hooks.scope import Hook, Scope
from jaxref.kernels.likelihood import with_slopes
from jaxref.kernels.span import Span
from jaxref.layers.block import Block
from jaxref.layers.declaration import Weight, by_name
from jaxref.layers.head import Ends
from jaxref.model import Model
from jaxref.running import programs
from jaxref.running.compiling import IN_FIXED_ORDER, NO_GRAPHS, compiled_with
from jaxref.running.executor import Executor
from jaxref.running.mesh import by_rows
from jaxref.running.options import Options
from jaxref.running.programs import Flow, PartOperands
from jaxref.spec import MainPlace
from jaxref.weights.matrix import Weights

Arrays = dict[str, Any]


class Batch(NamedTuple):
    span: Span
    targets: Int[Array, "batch time"]
    shares: Float[Array, "batch time"]  # of the mean loss


class Objective(struct.PyTreeNode):
    """`own` * cross-entropy + `anchor` * KL(teacher ‖ model). The two models share a head, which is frozen."""

    teacher: Array | None = None  # its last stream
    own: float = struct.field(pytree_node=False, default=1.0)
    anchor: float = struct.field(pytree_node=False, default=0.0)
    most_shares: int | None = struct.field(pytree_node=False, default=None)  # in a row: the head reads only so many


class Variables(Protocol):
    """A pytree that says what is differentiated at one place, and how that enters the weights."""

    def values(self, weights: Weights) -> Arrays: ...

    def substituted(self, weights: Weights, values: Arrays) -> Weights: ...


def backward(
    executor: Executor,
    batch: Batch,
    variables: Mapping[MainPlace, Variables],
    collect: Callable[[MainPlace, Arrays], None],
    *,
    budget: float = np.inf,
    objective: Objective | None = None,
    on_block: Callable[[], None] = lambda: None,
    hooks: Mapping[MainPlace, tuple[Hook, ...]] | None = None,
    on_slope: Callable[[int, Flow], None] | None = None,
) -> Array:
    """Hands each place's gradient to `collect`, the highest layer first, and returns the loss.

    Nothing below the lowest variable is differentiated. Blocks whose saved activations would pass `budget` bytes are
    computed again. With another `objective` than the cross-entropy, there can be no variables at the ends.
    `hooks` act in both passes. Those at the ends need variables there, even if these select no weight.
    `on_slope` gets the gradient of what each layer reads, down to layer 0. The head counts as one more layer.
    """
    spec, mesh, model, span = executor.spec, executor.mesh, cast(Model, executor.placed), batch.span
    outer, options = variables.get(None), Options(span.tokens.shape[1], batch.shares.dtype, hooks=hooks or {})
    at_ends = executor.at_ends(options)
    outer_roles = () if outer is None else jax.eval_shape(outer.values, model.outer)
    to_embedding = any(role in outer_roles for role in by_name(Weight, spec.ends.declare_embedding()))
    lowest = (
        0 if to_embedding or on_slope else min((place for place in variables if place is not None), default=spec.layers)
    )
    current, layers = executor.embed(span, None, options), range(lowest, spec.layers)
    span = current.span  # on the devices, so that no call copies it again
    for layer in range(lowest):
        executor.run_blocks(current, options, range(layer, layer + 1))
        on_block()

    def linearised(layer: int, flow: Flow) -> tuple[Flow, _Pullback]:
        operands = executor.operands(layer, model.blocks[layer], options)
        return _linearised(spec.blocks[layer], mesh, variables.get(layer), operands, flow, span)

    flow, tape = current.flow, list[Any]()  # for each block, its saved activations, or only its input
    saved_bytes: dict[Any, int] = {}
    for layer in layers:  # by the same program whatever the budget, so that it changes no bit
        before, (flow, pullback) = flow, linearised(layer, flow)
        if (kind := (spec.blocks[layer], pullback.structure)) not in saved_bytes:
            saved_bytes[kind] = sum(saved.size * saved.dtype.itemsize for saved in pullback.activations.values())
        budget -= saved_bytes[kind]
        tape.append(pullback if budget >= 0 else before)
        on_block()

    if outer is None:
        losses, slope = _frozen_head(spec.ends, mesh, model.outer, (flow.stream, objective or Objective(), batch))
        loss, from_head = losses.sum(), Arrays()
    else:
        loss, (from_head, slope) = _head(spec.ends, mesh, outer, at_ends, flow.stream, batch)
    cotangent = Flow(slope, jax.tree.map(_no_slope, flow.shared))
    on_slope = on_slope or (lambda layer, slope: None)
    on_slope(spec.layers, cotangent)
    for layer in reversed(layers):
        pullback = entry if isinstance(entry := tape.pop(), _Pullback) else linearised(layer, entry)[1]
        gradient, cotangent = _pull_back(pullback, variables.get(layer), model.blocks[layer], cotangent)
        collect(layer, gradient)
        on_slope(layer, cotangent)
        on_block()
    if outer is not None:
        collect(
            None,
            _embedding(spec.ends, outer, at_ends, span, cotangent, from_head) if to_embedding else from_head,
        )
    return loss


def _no_slope(value: Array) -> Any:
    """JAX has a type of its own for the slope of what is not a float, such as a choice of keys."""
    return jnp.zeros_like(value) if jnp.issubdtype(value.dtype, jnp.floating) else np.zeros(value.shape, jax.float0)


class _Pullback(struct.PyTreeNode):
    """A `jax.vjp` function that can leave one compiled program and enter another.

    It keeps the activations. The weights, which would be copied on their way out, are handed to it again.
    """

    activations: dict[int, Array]  # by their place among the function's leaves
    weights: tuple[tuple[int, int], ...] = struct.field(pytree_node=False)  # a place, and which weight belongs in it
    structure: Any = struct.field(pytree_node=False)


@compiled_with("block", "mesh", gpu_options=NO_GRAPHS)
def _linearised(
    block: Block, mesh: Mesh | None, variables: Variables | None, given: PartOperands, flow: Flow, span: Span
) -> tuple[Flow, _Pullback]:
    weights = given.weights

    def run(values: Arrays, flow: Flow) -> Flow:
        operands = given._replace(weights=variables.substituted(weights, values) if variables else weights)
        return flow.then(
            by_rows(
                mesh,
                lambda own, rows: programs.through_blocks((block,), [own], rows)[0],
                operands,
                (flow, span, [None]),
            )
        )

    values = variables.values(weights) if variables else {}
    flow, function = jax.vjp(run, values, flow)
    leaves, structure = jax.tree.flatten(function)
    # JAX names only the residuals that are differentiated arguments, in `args_res`, which it too finds by identity.
    # Frozen weights are not among those. One that is missed here is only copied, like an activation.
    number_of = {id(weight): number for number, weight in enumerate(jax.tree.leaves((weights, values)))}
    places = {place: number_of[id(leaf)] for place, leaf in enumerate(leaves) if id(leaf) in number_of}
    activations = {place: leaf for place, leaf in enumerate(leaves) if place not in places}
    return flow, _Pullback(activations, tuple(places.items()), structure)


@compiled_with(gpu_options=NO_GRAPHS)
def _pull_back(
    pullback: _Pullback, variables: Variables | None, weights: Weights, cotangent: Flow
) -> tuple[Arrays, Flow]:
    known = jax.tree.leaves((weights, variables.values(weights) if variables else {}))
    leaves = pullback.activations | {place: known[number] for place, number in pullback.weights}
    return jax.tree.unflatten(pullback.structure, [leaves[place] for place in sorted(leaves)])(cotangent)


@programs.program
def _frozen_head(ends: Ends, weights: Weights, rows: tuple[Array, Objective, Batch]) -> tuple[Array, Array]:
    stream, objective, batch = rows
    at, most = Scope(weights, batch.span), objective.most_shares or stream.shape[1]

    def counted(array: Array) -> Array:
        if most >= stream.shape[1]:
            return array
        places = lax.top_k(batch.shares, most)[1]
        return jax.vmap(lambda row, places: row.at[places].get(unique_indices=True))(array, places)

    def as_logits(products: Array, ids: Array) -> Array:
        return ends.as_logits(ends.biased(products, ids, at))

    normed, pull_back = jax.vjp(lambda stream: counted(ends.normed(stream, at)), stream)
    teacher = None if objective.teacher is None else counted(ends.normed(objective.teacher, at))
    targets, shares, head = counted(batch.targets), counted(batch.shares), weights[ends.head.role]
    losses, slopes = with_slopes(as_logits, head, normed, targets, objective.anchor, teacher, objective.own)
    return losses * shares, pull_back(slopes * shares[..., None])[0]


@compiled_with("ends", "mesh")
def _head(
    ends: Ends, mesh: Mesh | None, variables: Variables, given: PartOperands, stream: Array, batch: Batch
) -> tuple[Array, tuple[Arrays, Array]]:
    def loss(values: Arrays, stream: Array) -> Array:
        operands, rows = (
            PartOperands(variables.substituted(given.weights, values), given.hooks),
            (stream, batch.span, batch.targets),
        )
        return (programs.likelihood(ends, mesh, operands, rows).loss * batch.shares).sum()

    return jax.value_and_grad(loss, argnums=(0, 1))(variables.values(given.weights), stream)


@compiled_with("ends", donated="from_head", gpu_options=IN_FIXED_ORDER)
def _embedding(
    ends: Ends, variables: Variables, given: PartOperands, span: Span, slope: Flow, from_head: Arrays
) -> Arrays:
    def embed(values: Arrays) -> Flow:
        operands = PartOperands(variables.substituted(given.weights, values), given.hooks)
        at = programs.scope_of(ends, ends.width, operands, span)[1]
        return Flow(ends.embed(slope.stream.dtype, at), at.shared)

    return jax.tree.map(jnp.add, from_head, *jax.vjp(embed, variables.values(given.weights))[1](slope))
