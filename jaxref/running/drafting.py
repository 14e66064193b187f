"""Runs a drafter on what its target has computed, for one step or several."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxref.drafter import DRAFTER, Drafter
from jaxref.errors import InputError
from jaxref.hooks.patches import Edit
from jaxref.hooks.scope import Record
from jaxref.kernels.cache import KVCache
from jaxref.kernels.span import Span
from jaxref.layers.drafting import FED_BACK, HIDDEN, DraftEnds
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.drafters import drafter_alone
from jaxref.running.advancing import advanced, grown
from jaxref.running.budget import least_budget
from jaxref.running.executor import Executor, Pass
from jaxref.running.options import Options
from jaxref.running.programs import Flow, PartOperands, program, scope_of
from jaxref.running.watching import Watch
from jaxref.state import State


@program
def _next_state(ends: DraftEnds, operands: PartOperands, rows: tuple[Array, Span]) -> tuple[Array, Record]:
    ends, at = scope_of(ends, ends.width, operands, rows[1])
    return ends.next_state(rows[0], ends.normed(rows[0], at), at), at.record


@program
def _proposals(ends: DraftEnds, operands: PartOperands, rows: tuple[Array, Span]) -> tuple[Array, Record]:
    ends, at = scope_of(ends, ends.width, operands, rows[1])
    return ends.proposals(ends.normed(rows[0], at), at), at.record


@program
def _cluster_scores(ends: DraftEnds, operands: PartOperands, rows: tuple[Array, Span]) -> tuple[Array, Record]:
    ends, at = scope_of(ends, ends.width, operands, rows[1])
    return ends.cluster_scores(ends.normed(rows[0], at), at), at.record


class DraftExecutor(Executor):
    """Runs a drafter as a model by itself. It shares the target's weights, or is streamed as those are."""

    def __init__(self, target: Executor, drafter: Drafter) -> None:
        self.drafter, whole = drafter, target.weights
        if target.streams and isinstance(whole, Checkpoint):
            super().__init__(drafter_alone(whole, drafter), budget=least_budget(whole.layout, whole.source))
        else:
            super().__init__(drafter_alone(target.placed, drafter), target.mesh)
            self.shard = target.shard

    def step(self, span: Span, state: State | None, shared: dict[str, Any], options: Options) -> Pass:
        batch, time = span.tokens.shape
        options = options.for_call(self.spec, batch, time, state.capacity if state else time)
        current = self.embed(span, state, options)
        current.flow = Flow(current.stream, shared)
        self.run_blocks(current, options, range(self.spec.layers))
        return current

    def next_state(self, finished: Pass) -> Array:
        return self._of_pass(_next_state, finished)

    def proposals(self, finished: Pass) -> Array:
        return self._of_pass(_proposals, finished)

    def cluster_scores(self, finished: Pass) -> Array:
        return self._of_pass(_cluster_scores, finished)

    def _of_pass(self, program: Any, finished: Pass) -> Array:
        result, record = self._at_ends(program, self.spec.ends, finished.options, finished.stream, finished.span)
        finished.take(None, record)
        return result


def from_target(drafter: Drafter, values: Mapping[str, Any], before: State | None = None) -> dict[str, Any]:
    """What a drafter's layers find in `at.shared`, from the `values` of the target's sites and its earlier state."""
    shared: dict[str, Any] = {HIDDEN: jnp.concatenate([values[name] for name in drafter.reads], axis=-1)}
    for name, layer in drafter.takes:
        rows = KVCache(*(values[f"{layer}.mixer.{part}"].swapaxes(1, 2) for part in ("key", "value")))
        shared[name] = rows, before and before.blocks[layer].cache
    return shared


class Step(NamedTuple):
    executor: DraftExecutor
    finished: Pass
    state: State | None  # after it, if it read tokens for good, and not only to guess further


def steps(
    executors: Sequence[DraftExecutor],
    span: Span,
    following: Sequence[Array],
    shared: dict[str, Any],
    states: Sequence[State],
    options: Options,
) -> Iterator[Step]:
    """`span` is the target's. Step k reads the tokens `following[k]`, which stand k + 1 places later than the span's.

    A drafter that makes a further step puts those rows after its cache's. Each sees the first step's rows up to its
    own, and its own row of each later step, as if it were the only guess that had been followed.
    """
    (batch, time), rows = span.tokens.shape, span.slots[..., None]
    for number, (executor, tokens) in enumerate(zip(executors, following, strict=True)):
        drafter, again = executor.drafter, number >= len(states)
        origin = jnp.full(batch, drafter.first_position + number * (not drafter.takes), jnp.int32)
        own = span.replace(tokens=tokens, origin=origin)
        if not again:
            state = states[number]
        elif not drafter.takes:
            capacity, slots = states[0].capacity, jnp.arange(state.capacity + time, dtype=jnp.int32)
            own_row = (slots >= capacity) & ((slots - capacity) % time == rows - span.start[:, None, None])
            start, state = jnp.full(batch, state.capacity, jnp.int32), grown(state, len(slots))
            own = own.replace(start=start, origin=origin + span.start - start, visible=(slots <= rows) | own_row)
        finished = executor.step(own, state, shared, replace(options, watch=_within(drafter, options.watch)))
        shared = {name: shared[name] for name, _ in drafter.takes} | {FED_BACK: executor.next_state(finished)}
        state = advanced(finished)
        yield Step(executor, finished, None if again else state)


def _within(drafter: Drafter, watch: Watch) -> Watch:
    """Under the names that its sites have when it is a model by itself."""
    start = f"{drafter.name}."

    def own(name: str) -> str:
        if name.startswith(DRAFTER) and not name.startswith(start):
            raise InputError(f"a hook in {drafter.name!r} cannot ask for {name!r}, which is of another step")
        return name.removeprefix(start)

    def renamed(edit: Edit) -> Edit:
        return lambda value, look: edit(value, lambda name: look(own(name)))

    patches = {own(name): renamed(edit) for name, edit in watch.patches.items() if name.startswith(start)}
    return Watch(patches, tuple(own(name) for name in watch.captures if name.startswith(start)))
