"""A run that keeps what enters each block, so that it can be taken up there again, upwards or downwards."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.core import Tracer
from jaxtyping import Float, Int

from jaxref.boundary.arrays import as_numpy
from jaxref.errors import InputError
from jaxref.hooks.patches import Captured
from jaxref.hooks.scope import Hook, Record, Scope
from jaxref.hooks.sites import Site
from jaxref.kernels.precision import compute_dtype
from jaxref.kernels.span import Span
from jaxref.layers.block import Block
from jaxref.layers.head import Ends
from jaxref.pure import guarded_executor
from jaxref.reference import AnyModel, resolve
from jaxref.running import programs
from jaxref.running.backward import Batch
from jaxref.running.executor import Executor
from jaxref.running.options import Options
from jaxref.running.programs import Flow, PartOperands
from jaxref.running.rows import CallerRows, as_whole, in_context
from jaxref.spec import MainPlace, Spec, declared
from jaxref.state import State
from jaxref.weights.matrix import Weights

# The embedding, a block or the head: (part, operands, (flow, span, whatever else it needs for each row)).
Step = Callable[[Any, PartOperands, tuple[Flow, Span, Any]], tuple[Flow, Record]]


class Probe(Hook):
    """Asks for the slope at the `measured` sites of one place. No slope passes back through a `fixed` one."""

    by_tile = False
    measured: tuple[str, ...] = struct.field(pytree_node=False, default=())
    fixed: tuple[str, ...] = struct.field(pytree_node=False, default=())
    biases: tuple[str, ...] = struct.field(pytree_node=False, default=())  # roles, which the `gain` multiplies
    carries: bool = struct.field(pytree_node=False, default=False)  # a change to one token's memory, on to the next
    nudges: dict[str, Array] = struct.field(default_factory=dict)
    gain: Any = None

    def wants(self, site: Site) -> bool:
        return site.name in self.measured or site.name in self.fixed

    def __call__(self, site: Site, value: Array, at: Scope, *, carried_on: Any = None, **_: Any) -> Array:
        value = lax.stop_gradient(value) if site.name in self.fixed else value
        if site.name not in self.measured:
            return value
        at.record[site.name], nudged = Captured(value), value + self.nudges[site.name]
        return carried_on(value, nudged) if carried_on and self.carries else nudged

    def rewritten(self, part: Any, weights: Weights) -> tuple[Any, Weights]:
        return part, weights | {role: weights[role].astype(self.gain.dtype) * self.gain for role in self.biases}


class Slopes(NamedTuple):
    """Of one place. The sites' names have no layer's number."""

    values: dict[str, Array]
    slopes: dict[str, Array]
    biases: Float[Array, " batch"]  # the slope of their gain


@dataclass(frozen=True)
class Run:
    executor: Executor
    rows: CallerRows
    options: Options

    @classmethod
    def of(
        cls, caller: str, model: AnyModel, tokens: Any, lengths: Any, attention_mask: Any, dtype: Any, *, exact: bool
    ) -> "Run":
        """One sequence counts as a batch of one."""
        setup, dtype = resolve(model, caller, ("context", "budget")), compute_dtype(dtype)
        if (tokens := as_whole("tokens", tokens)).ndim == 1:
            tokens = tokens[None]
            if attention_mask is not None:
                traced = isinstance(attention_mask, Tracer)
                attention_mask = (attention_mask if traced else as_numpy("attention_mask", attention_mask))[None]
        rows = CallerRows.of(setup.executor.spec, tokens, lengths, attention_mask, exact=exact)
        if not isinstance(rows.span.lengths, Tracer) and not rows.span.lengths.all():
            raise InputError(f"{caller} needs a token in every row, and row {rows.span.lengths.argmin()} has none")
        span = in_context(Batch(rows.span, rows.span.tokens, rows.span.valid), setup.context, rows.time).span
        return cls(guarded_executor(setup, dtype), rows._replace(span=span), Options(rows.time, dtype))

    @property
    def spec(self) -> Spec:
        return self.executor.spec

    def ascend(self, span: Span, state: State | None = None) -> list[Flow]:
        """What enters each block, and then the head."""
        current = self.executor.embed(span, state, self.options)
        flows = [current.flow]
        for layer in range(self.spec.layers):
            self.executor.run_blocks(current, self.options, [layer])
            flows.append(current.flow)
        return flows

    def descend(
        self,
        flows: list[Flow],
        probes: Mapping[MainPlace, Probe],
        head: Step,
        columns: Int[Array, "batch some"],
        given: Any,
        slope: Array,
    ) -> Iterator[tuple[MainPlace, Slopes]]:
        """From the head down to the lowest probe. The `head` reads some `columns`, and its output has this `slope`.

        Each block is computed again from its input, so no more than one block's weights or activations are needed.
        """

        def through(step: Step, place: MainPlace, *rows: Any) -> tuple[Flow, Slopes]:
            options = replace(self.options, hooks={place: (probes.get(place, Probe()),)})
            part = step, self.spec.part(place), self.spec.width
            return self.executor.call_at(place, _pulled_back, part, options, *rows)

        span = self.rows.span
        read, spread = jax.vjp(lambda stream: at_columns(stream, span, columns)[0], flows[-1].stream)
        rows = flows[-1]._replace(stream=read), at_columns(flows[-1].stream, span, columns)[1], given
        cotangent, found = through(head, None, rows, Flow(slope, {}))
        yield None, found
        cotangent = cotangent._replace(stream=spread(cotangent.stream)[0])
        to_embedding = None in probes and "embedding" in probes[None].measured
        lowest = 0 if to_embedding else min((place for place in probes if place is not None), default=self.spec.layers)
        for layer in reversed(range(lowest, self.spec.layers)):
            cotangent, found = through(_block, layer, (flows[layer], span, None), cotangent)
            yield layer, found
        if to_embedding:
            yield None, through(_embedding, None, (Flow(flows[0].stream, {}), span, None), cotangent)[1]


def at_columns(stream: Array, span: Span, columns: Int[Array, "batch some"]) -> tuple[Array, Span]:
    """Some positions of a stream, for the head, which takes only their number from the span."""
    return jnp.take_along_axis(stream, columns[..., None], 1), span.replace(tokens=np.zeros(columns.shape, np.int32))


def full_name(place: MainPlace, name: str) -> str:
    return name if place is None else f"{place}.{name}"


def _embedding(ends: Ends, operands: PartOperands, rows: tuple[Flow, Span, None]) -> tuple[Flow, Record]:
    ends, at = programs.scope_of(ends, ends.width, operands, rows[1])
    return Flow(ends.embed(rows[0].stream.dtype, at), at.shared), at.record


def _block(block: Block, operands: PartOperands, rows: tuple[Flow, Span, None]) -> tuple[Flow, Record]:
    new, [(_, record)] = programs.through_blocks((block,), [operands], (*rows[:2], [None]))
    return rows[0].then(new), record


@programs.program
def _pulled_back(
    static: tuple[Step, Any, int], operands: PartOperands, rows: tuple[tuple[Flow, Span, Any], Flow]
) -> tuple[Flow, Slopes]:
    (step, part, width), ((flow, span, given), cotangent) = static, rows
    (probe,), (batch, time), dtype = operands.hooks, span.tokens.shape, flow.stream.dtype
    assert isinstance(probe, Probe)
    sites, one = declared(Site, part, width), jnp.ones((), dtype)
    zeros = {name: jnp.zeros(sites[name].shape(batch, time, time), dtype) for name in probe.measured}

    def run(flow: Flow, nudges: dict[str, Array], gain: Array = one) -> tuple[Flow, Record]:
        return step(part, operands._replace(hooks=(probe.replace(nudges=nudges, gain=gain),)), (flow, span, given))

    _, pull_back, record = jax.vjp(run, flow, zeros, has_aux=True)
    (earlier, slopes), biases = pull_back(cotangent), jnp.zeros(batch, dtype)
    if probe.biases:  # forwards, since a backward pass would sum their slope over the rows
        _, added = jax.jvp(lambda gain: run(flow, zeros, gain)[0].stream, (one,), (one,))
        biases = (added * cotangent.stream).sum(axis=(1, 2))
    values = {name: each.value for name, each in record.items()}
    return earlier, Slopes(values, {name: slope for name, slope in slopes.items() if name in values}, biases)
