"""Takes a batch through a model. Equal layers share one compilation, as a loop of calls or as a scan."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxref.hooks.patches import Captured
from jaxref.hooks.scope import Record
from jaxref.kernels.likelihood import Likelihood
from jaxref.kernels.span import Span
from jaxref.kernels.tiles import tiles
from jaxref.running import programs
from jaxref.running.mesh import split_by_rows
from jaxref.running.options import Options
from jaxref.running.programs import Flow, Held
from jaxref.running.residence import Residence
from jaxref.running.stacking import Stacked
from jaxref.spec import Place
from jaxref.state import State, require_positions
from jaxref.weights.matrix import Weights


@dataclass
class Pass:
    """One batch on its way through the blocks. Without a `state` it starts at position 0, and keeps no cache."""

    span: Span
    state: State | None
    flow: Flow
    options: Options  # with the user's hooks, as they were traced for this call
    updates: Any = ()  # a BlockState for each block
    records: list[Record] = field(default_factory=list)
    residuals: list[Array] = field(default_factory=list)
    captured: dict[str, Array] = field(default_factory=dict)

    def take(self, place: Place, record: Record) -> Record:
        """Keeps what a record has captured, and gives the rest."""
        for name in [name for name, entry in record.items() if isinstance(entry, Captured)]:
            self.captured[name if place is None else f"{place}.{name}"] = record.pop(name).value
        return record

    @property
    def stream(self) -> Array:
        return self.flow.stream


class Executor:
    def __init__(self, residence: Residence) -> None:
        self.residence, self.spec, self.mesh = residence, residence.spec, residence.mesh

    def run(self, span: Span, state: State | None, options: Options) -> Pass:
        batch, time = span.tokens.shape
        options = options.for_call(self.spec, batch, time, state.capacity if state else time)
        current = self.embed(span, state, options)
        if options.uniform and isinstance(self.residence.blocks, Stacked):
            self._scan(current, options, self.residence.blocks)
        else:
            self.run_blocks(current, options, range(self.spec.layers))
        if options.record:
            record = self._at_ends(programs.head_record, self.spec.ends, options, current.stream, current.span)
            current.records.append(current.take(None, record))
        return current

    def embed(self, span: Span, state: State | None, options: Options) -> Pass:
        is_bounded = self.spec.learned_positions or self.spec.limit
        if is_bounded and not any(isinstance(part, Tracer) for part in (span.start, span.lengths)):
            require_positions(self.spec, int(np.max(np.asarray(span.start) + np.asarray(span.lengths))))
        span, held = split_by_rows(span, self.mesh), self.held(None, self.residence.outer, options)
        flow, record = self.call(programs.embedding, (self.spec.ends, options.dtype), held, span)
        current = Pass(span, state, flow, options)
        current.take(None, record)
        return current

    def run_blocks(self, current: Pass, options: Options, layers: range) -> None:
        one_token = current.stream.shape[1] == 1 and not (options.residuals or self.residence.waits)
        size, weights = _blocks_at_once(len(layers)) if one_token else 1, self.residence.each_block(layers)
        for group in (layers[first : first + size] for first in range(0, len(layers), size)):
            specs, held = (
                self.spec.blocks[group.start : group.stop],
                [self.held(at, next(weights), options) for at in group],
            )
            states = [current.state.blocks[layer] if current.state else None for layer in group]
            flow, effects = self.call(programs.blocks, specs, held, (current.flow, current.span, states))
            current.flow = Flow(flow.stream, current.flow.shared | flow.shared)
            del held  # or streamed weights would outlive the reading of the next
            current.updates += tuple(state for state, _ in effects)
            current.records += [current.take(layer, record) for layer, (_, record) in zip(group, effects, strict=True)]
            current.residuals += [current.stream] * options.residuals

    def _scan(self, current: Pass, options: Options, weights: Stacked) -> None:
        firsts = [stretch.layers[: stretch.period] for stretch in weights.stretches]
        periods = tuple(self.spec.blocks[layers.start : layers.stop] for layers in firsts)
        hooks = [[options.hooks_at(self.spec, layer) for layer in layers] for layers in firsts]
        rows = current.flow, current.span, current.state and current.state.blocks
        current.flow, current.updates = self.call(programs.scanned_blocks, periods, (weights, hooks), rows)

    def final_norm(self, stream: Array, span: Span, options: Options) -> Array:
        return self._at_ends(programs.final_norm, self.spec.ends, options, stream, span)

    def logits(self, stream: Array, span: Span, options: Options, *, normed: bool = False) -> Array:
        return self._at_ends(programs.logits, (self.spec.ends, normed), options, stream, span)[0]

    def all_logits(self, finished: Pass) -> Array:
        """Of a whole pass, which also gets what is captured in the head."""
        rows = finished.stream, finished.span
        logits, record = self._at_ends(programs.logits, (self.spec.ends, False), finished.options, *rows)
        finished.take(None, record)
        return logits

    def write_logits(self, finished: Pass, into: np.ndarray) -> None:
        """Those of a pass of one row. A CPU writes them a tile at a time, since each fresh page of a copy is slow."""
        options, vocab, head = finished.options, self.spec.vocab, self.residence.outer[self.spec.head.role]
        size = min(tiles().logit_elements // finished.stream.shape[1], head.rows_at_once)
        if size >= vocab or jax.default_backend() != "cpu" or options.hooks_at(self.spec, None):
            into[:] = np.asarray(self.all_logits(finished))[0, : len(into)]
            return
        rows = self.final_norm(finished.stream, finished.span, options), finished.span
        held, under_way = self.held(None, self.residence.outer, options), deque[tuple[int, Array]]()
        for start in range(0, vocab, size):
            first = min(start, vocab - size)
            tile = self.call(programs.some_logits, (self.spec.ends, size), (held, np.int32(first)), rows)
            under_way.append((first, tile))
            while len(under_way) > (start + size < vocab):  # one is copied while the next is computed
                first, tile = under_way.popleft()
                into[:, first : first + size] = np.asarray(tile)[0, : len(into)]

    def capture_in_head(self, finished: Pass, with_product: bool) -> None:
        """Gives a pass what is captured in the head, without the cost of the logits unless their product is wanted."""
        if with_product:
            self.all_logits(finished)
        else:
            rows = finished.stream, finished.span
            finished.take(None, self._at_ends(programs.head_record, self.spec.ends, finished.options, *rows))

    def likelihood(self, finished: Pass, targets: Any) -> Likelihood:
        rows = finished.stream, finished.span, split_by_rows(targets, self.mesh)
        return self._at_ends(programs.likelihood, self.spec.ends, finished.options, *rows)

    def window(self, stream: Array, span: Span, first: Any, size: int) -> tuple[Array, Span]:
        """`size` positions of a stream, from each row's own `first` on."""
        if stream.shape[1] == 1 == size:
            return stream, span
        first = split_by_rows(np.full(len(stream), first, np.int32), self.mesh)
        return programs.window(size, self.mesh, None, (stream, span, first))

    def call(self, program: Callable[..., Any], part: Any, common: Any, rows: Any) -> Any:
        return self.residence.call(program, part, self.mesh, common, rows)

    def _at_ends(self, program: Callable[..., Any], part: Any, options: Options, *rows: Any) -> Any:
        return self.call(program, part, self.held(None, self.residence.outer, options), rows)

    def held(self, place: Place, weights: Weights, options: Options) -> Held:
        hooks, layer = options.hooks_at(self.spec, place), self.spec.layers if place is None else place
        numbered = (hooks and options.flips is not None) or (place is not None and self.spec.blocks[place].numbered)
        return Held(weights, hooks, np.int32(layer) if numbered else None)


def _blocks_at_once(layers: int) -> int:
    """Equal groups, where the number allows it, share one program."""
    most = tiles().blocks_for_one_token
    return next((size for size in range(most, most // 2, -1) if layers % size == 0), most)
