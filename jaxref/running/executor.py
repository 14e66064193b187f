"""Takes batches through a model, one compiled block at a time, so that equal layers cost one compilation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.errors import UnsupportedError
from jaxref.hooks.arithmetic import Controls, Probe, Record
from jaxref.hooks.calls import FlipTable
from jaxref.hooks.modes import EXACT, Arithmetic
from jaxref.kernels.tiles import tiles
from jaxref.layers import block, head
from jaxref.layers.block import BlockOutput
from jaxref.layers.head import Likelihood
from jaxref.layers.rope import for_context
from jaxref.model import Model
from jaxref.running.compiling import compiled, compiled_with
from jaxref.spec import Block, Experts, Spec
from jaxref.state import BlockState, Span, State
from jaxref.weights.matrix import Matrix, Weights

TABLES = ("embedding", "head")  # the outer weights that have a row for each token
Results = TypeVar("Results")

embed = jax.jit(head.embed, static_argnames=("scale", "streams", "dtype"))
_logits = compiled(head.logits, "spec")
_likelihood = compiled(head.likelihood, "spec")
_head_record = compiled(head.head_record, "spec", "kind")


@compiled_with("specs")
def _run_blocks(
    specs: tuple[Block, ...],
    weights: Sequence[Weights],
    states: Sequence[BlockState | None],
    stream: Array,
    span: Span,
    controls: Sequence[Controls],
) -> list[BlockOutput]:
    outputs: list[BlockOutput] = []
    for spec, own_weights, state, own_controls in zip(specs, weights, states, controls, strict=True):
        outputs.append(
            block.block(spec, own_weights, state, outputs[-1].stream if outputs else stream, span, own_controls)
        )
    return outputs


def _blocks_at_once(layers: int) -> int:
    """Equal groups, where the number allows it, share one program."""
    most = tiles().blocks_for_one_token
    return next((size for size in range(most, most // 2, -1) if layers % size == 0), most)


def run_block(
    spec: Block, weights: Weights, state: BlockState | None, stream: Array, span: Span, controls: Controls
) -> BlockOutput:
    return _run_blocks((spec,), (weights,), [state], stream, span, (controls,))[0]


@compiled
def _last(stream: Array, span: Span) -> tuple[Array, Array]:
    index = jnp.maximum(span.lengths - 1, 0)
    return jnp.take_along_axis(stream, index[:, None, None], axis=1), span.start + index


@dataclass(frozen=True)
class Options:
    """How a run computes, and what it keeps."""

    context: int
    dtype: np.dtype = field(default_factory=lambda: np.dtype(np.float64))
    arithmetic: Arithmetic = EXACT
    flips: FlipTable | None = None
    routes: Mapping[int, Array] = field(default_factory=dict)
    record: bool = False
    residuals: bool = False
    probe: Probe | None = None

    def __post_init__(self) -> None:
        if self.arithmetic != EXACT and self.dtype != np.float64:
            raise UnsupportedError(f"an engine's roundings are defined on float64, and this run is in {self.dtype}")

    def controls(self, layer: int, routed: bool = False) -> Controls:
        controls = Controls(self.arithmetic, self.record, routes=self.routes.get(layer), probe=self.probe)
        if self.flips is None or not (routed or self.arithmetic != EXACT):
            return controls
        return controls.replace(layer=np.int32(layer), flips=self.flips)


@dataclass
class Pass:
    """One batch on its way through the blocks. Without a `state` it starts at position 0, and keeps no cache."""

    span: Span
    state: State | None
    stream: Array
    updates: list[BlockState] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    residuals: list[Array] = field(default_factory=list)

    def state_of(self, layer: int) -> BlockState | None:
        return None if self.state is None else self.state.blocks[layer]

    def last(self) -> tuple[Array, Array]:
        """The stream at each row's last token, and that token's position."""
        return (self.stream, self.span.start) if self.stream.shape[1] == 1 else _last(self.stream, self.span)

    def accept(self, output: BlockOutput, options: Options) -> None:
        self.stream = output.stream
        self.records.append(output.record)
        if self.state is not None:
            self.updates.append(output.state)
        if options.residuals:
            self.residuals.append(output.stream)


class Driver(ABC):
    """Subclasses say where the weights come from."""

    spec: Spec
    head_weights: Weights  # all but the matrix
    head_kind: str

    @abstractmethod
    def embed(self, span: Span, dtype: np.dtype) -> Array: ...

    @abstractmethod
    def run_blocks(self, passes: Sequence[Pass], options: Options, layers: range) -> None:
        """Takes all the passes through each block before the next."""

    @abstractmethod
    def head_slices(self) -> Iterator[tuple[int, Matrix]]:
        """The head's matrix as (first row, rows)."""

    def block_and_controls(self, layer: int, options: Options) -> tuple[Block, Controls]:
        spec = for_context(self.spec.blocks[layer], options.context)
        return spec, options.controls(layer, isinstance(spec.feed_forward, Experts))

    def run(self, batches: Sequence[tuple[Span, State | None]], options: Options) -> list[Pass]:
        passes = [Pass(span, state, self.embed(span, options.dtype)) for span, state in batches]
        self.run_blocks(passes, options, range(self.spec.layers))
        if options.record:
            controls = options.controls(self.spec.layers)
            for each in passes:
                arguments = self.head_weights, self.head_kind, each.stream, each.span.start, controls
                each.records.append(_head_record(self.spec.head, *arguments))
        return passes

    def logits(self, stream: Array, start: Array | np.ndarray, options: Options) -> Array:
        """For a final stream whose rows begin at the positions `start`."""
        controls = options.controls(self.spec.layers)
        parts = [
            self.settled(_logits(self.spec.head, self.head_weights, matrix, stream, start, controls))
            for _, matrix in self.head_slices()
        ]
        return parts[0] if len(parts) == 1 else jnp.concatenate(parts, axis=-1)

    def likelihoods(
        self, passes: Sequence[Pass], targets: Sequence[Array | np.ndarray], options: Options
    ) -> list[Likelihood]:
        controls = options.controls(self.spec.layers)
        totals: list[Likelihood] = []
        for first, matrix in self.head_slices():
            parts = [
                _likelihood(
                    self.spec.head, self.head_weights, matrix, each.stream, each.span.start, wanted - first, controls
                )
                for each, wanted in zip(passes, targets, strict=True)
            ]
            totals = self.settled(list(map(Likelihood.merge, totals, parts)) if totals else parts)
        return totals

    def settled(self, results: Results) -> Results:
        """A driver that must free weights waits here for the work that reads them."""
        return results


class Resident(Driver):
    """All the weights are in memory. It is pure, so the model may be traced."""

    def __init__(self, model: Model) -> None:
        self.model, self.spec, self.head_kind = model, model.spec, model.head_matrix.kind
        self.head_weights = {role: weight for role, weight in model.outer.items() if role not in TABLES}

    def embed(self, span: Span, dtype: np.dtype) -> Array:
        return embed(self.model.outer["embedding"], span.tokens, self.spec.embedding_scale, self.spec.streams, dtype)

    def run_blocks(self, passes: Sequence[Pass], options: Options, layers: range) -> None:
        size = _blocks_at_once(len(layers)) if passes[0].stream.shape[1] == 1 else 1
        for group in (layers[first : first + size] for first in range(0, len(layers), size)):
            specs, controls = zip(*(self.block_and_controls(layer, options) for layer in group), strict=True)
            weights = self.model.blocks[group.start : group.stop]
            for each in passes:
                states = [each.state_of(layer) for layer in group]
                for output in _run_blocks(specs, weights, states, each.stream, each.span, controls):
                    each.accept(output, options)

    def head_slices(self) -> Iterator[tuple[int, Matrix]]:
        yield 0, self.model.head_matrix
