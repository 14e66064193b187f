"""What is compiled. Each program takes a static part of the spec, what all rows have in common, and the rows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxref.hooks.scope import Hook, Numbered, Record, Scope
from jaxref.hooks.sites import Site
from jaxref.kernels.likelihood import Likelihood
from jaxref.kernels.span import Span
from jaxref.layers.block import Block, BlockState
from jaxref.layers.head import Ends
from jaxref.running.compiling import compiled
from jaxref.running.mesh import Split, by_rows
from jaxref.running.sharding import callers_split
from jaxref.running.stacking import Stacked
from jaxref.spec import declared
from jaxref.weights.matrix import Weights

PERIODS_FOR_ONE_TOKEN = 3  # in each turn of a scan: one alone takes no longer than its launch
MANY_ROWS = 32  # whose caches cost more to copy, as a turn of several periods does, than the launches saved


class Flow(NamedTuple):
    """What goes from block to block."""

    stream: Array
    shared: dict[str, Any]

    def then(self, later: "Flow") -> "Flow":
        return Flow(later.stream, self.shared | later.shared)


class PartOperands(NamedTuple):
    """What the rows have in common at one block, or at the ends."""

    weights: Weights
    hooks: tuple[Hook, ...] = ()
    layer: Any = None


def program(function: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Mesh | None, Any, Any], Any]:
    def on_mesh(part: Any, mesh: Mesh | Split | None, common: Any, rows: Any) -> Any:
        if mesh is None:
            return function(part, common, rows)
        return by_rows(mesh, functools.partial(function, part), common, rows)

    on_mesh.__name__ = function.__name__
    run = compiled(on_mesh, "part", "mesh")
    return lambda part, mesh, common, rows: run(part, mesh or callers_split(common, rows), common, rows)


def scope_of(
    part: Any, width: int, operands: PartOperands, span: Span, shared: dict[str, Any] | None = None
) -> tuple[Any, Scope]:
    weights, layer = operands.weights, operands.layer
    for hook in operands.hooks:
        part, weights = hook.rewritten(part, weights)
        layer = hook.layer if layer is None and isinstance(hook, Numbered) else layer
    return part, Scope(weights, span, operands.hooks, declared(Site, part, width), layer, dict(shared or {}))


def through_blocks(specs: tuple[Block, ...], operands: Any, rows: Any) -> tuple[Flow, list[tuple[BlockState, Record]]]:
    """The one loop over blocks. A state of None is an empty one, with no cache to read, and no next one is kept.

    Of the shared values it gives only the new ones, since a program copies whatever it returns.
    """
    (flow, span, states), effects = rows, []
    for block, own, state in zip(specs, operands, states, strict=True):
        batch, _, width = flow.stream.shape
        block, at = scope_of(block, width // block.streams, own, span, flow.shared)
        before = state or block.init_state(width // block.streams, batch, 0, flow.stream.dtype).replace(cache=None)
        stream = span.embeddings.entering(flow.stream, at.layer) if span.embeddings else flow.stream
        stream, after = block.apply(stream, before, at)
        flow = Flow(stream, at.shared)
        effects.append((state and after, at.record))
    new = {name: value for name, value in flow.shared.items() if value is not rows[0].shared.get(name)}
    return Flow(flow.stream, new), effects


blocks = program(through_blocks)


@program
def scanned_blocks(periods: tuple[tuple[Block, ...], ...], common: Any, rows: Any) -> tuple[Flow, Stacked]:
    """Every block, by one scan for each stretch of equal periods."""
    (weights, hooks), (flow, span, states), updates = common, rows, []
    unroll = PERIODS_FOR_ONE_TOKEN if flow.stream.shape[1] == 1 and len(flow.stream) < MANY_ROWS else 1
    for number, stretch in enumerate(weights.stretches):

        def period(flow: Flow, own: Any, number: int = number) -> tuple[Flow, tuple[BlockState, ...]]:
            operands = map(PartOperands, own[0], hooks[number], own[1])
            new, effects = through_blocks(periods[number], operands, (flow, span, own[2]))
            return flow.then(new), tuple(state for state, _ in effects)

        layers = [np.array(member, np.int32) for member in stretch.members]
        own_states = states.stacks[number] if states else [None] * stretch.period
        stacks = weights.stacks[number], layers, own_states
        if len(stretch.layers) > stretch.period:
            flow, update = lax.scan(period, flow, stacks, unroll=unroll)
        else:  # it may add to the shared values, which the carry of a scan cannot
            flow, update = period(flow, jax.tree.map(lambda stack: stack[0], stacks))
            update = jax.tree.map(lambda array: array[None], update)
        updates.append(update)
    return flow, weights.replace(stacks=tuple(updates))


@program
def embedding(part: tuple[Ends, np.dtype], operands: PartOperands, span: Span) -> tuple[Flow, Record]:
    ends, at = scope_of(part[0], part[0].width, operands, span)
    return Flow(ends.embed(part[1], at), at.shared), at.record


@program
def final_norm(ends: Ends, operands: PartOperands, rows: tuple[Array, Span]) -> Array:
    ends, at = scope_of(ends, ends.width, operands, rows[1])
    return ends.normed(rows[0], at)


@program
def logits(part: tuple[Ends, bool], operands: PartOperands, rows: tuple[Array, Span]) -> tuple[Array, Record]:
    """The flag says whether the stream has been through the final norm."""
    ends, at = scope_of(part[0], part[0].width, operands, rows[1])
    return ends.logits(rows[0] if part[1] else ends.normed(rows[0], at), at), at.record


@program
def logits_of_each(ends: Ends, weights: Weights, runs: list[tuple[PartOperands, Array, Span]]) -> list[Array]:
    """Of streams that have been through the final norm, each with its own hooks, by one pass over the head."""

    def of_one(operands: PartOperands, normed: Array, span: Span) -> Array:
        own, at = scope_of(ends, ends.width, operands._replace(weights=weights), span)
        return own.logits(normed, at)

    return list(jax.vmap(of_one)(*jax.tree.map(lambda *each: jnp.stack(each), *runs)))


@program
def some_logits(part: tuple[Ends, int], common: tuple[PartOperands, Array], rows: tuple[Array, Span]) -> Array:
    """So many entries of the vocabulary, from a first one on. The stream has been through the final norm."""
    ends, at = scope_of(part[0], part[0].width, common[0], rows[1])
    return ends.some_logits(rows[0], common[1], part[1], at)


@program
def likelihood(ends: Ends, operands: PartOperands, rows: tuple[Array, Span, Array]) -> Likelihood:
    ends, at = scope_of(ends, ends.width, operands, rows[1])
    return ends.likelihood(ends.normed(rows[0], at), rows[2], at)


@program
def head_record(ends: Ends, operands: PartOperands, rows: tuple[Array, Span]) -> Record:
    """The margins of what the head reads, without the cost of the logits."""
    ends, at = scope_of(ends, ends.width, operands, rows[1])
    ends.operand(ends.normed(rows[0], at), at)
    return at.record


@program
def window(size: int, _: None, rows: tuple[Array, Span, Array]) -> tuple[Array, Span]:
    """`size` positions of a stream from each row's own `first`, with their span."""
    stream, span, first = rows
    index = first[:, None] + jnp.arange(size, dtype=jnp.int32)
    tokens, lengths = jnp.take_along_axis(span.tokens, index, 1, mode="clip"), (span.lengths - first).clip(0, size)
    stream = jnp.take_along_axis(stream, index[..., None], 1, mode="clip")
    given = jax.tree.map(lambda rows: jax.vmap(lambda row, at: row[at])(rows, index), span.embeddings)
    return stream, Span(tokens, span.start + first, lengths, span.context, embeddings=given)
