"""Takes a batch through a model. Equal layers share one compilation, as a loop of calls or as a scan."""

import contextlib
import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.sharding import Mesh

from jaxref.errors import InputError
from jaxref.hooks.patches import Captured
from jaxref.hooks.scope import Record
from jaxref.kernels.likelihood import Likelihood
from jaxref.kernels.span import Span
from jaxref.kernels.tiles import tiles
from jaxref.loading.checkpoint import Checkpoint
from jaxref.model import Model, read_model
from jaxref.running import programs
from jaxref.running.arriving import arrived
from jaxref.running.budget import default_budget, fits, rows_that_fit
from jaxref.running.mesh import on_every_device, split_by_rows, spread
from jaxref.running.options import Options
from jaxref.running.programs import Flow, PartOperands
from jaxref.running.stacking import Stacked
from jaxref.running.streaming import Streaming
from jaxref.running.uploading import Upload, start_model
from jaxref.spec import Place, TowerLayer
from jaxref.state import State, require_positions, require_text_tokens
from jaxref.weights.matrix import Weights

MOST_SHARING_A_HEAD = 12  # runs, whose logits then exist together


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
        self.options.handed_on.update({name: self.captured[name] for name in self.options.hands_on & {*self.captured}})
        return record

    @property
    def stream(self) -> Array:
        return self.flow.stream


class Executor:
    """Places a model's weights when they are first needed, and runs its programs on them.

    A `Model` stays where it is. A `Checkpoint` is read onto the `mesh`, with a share for each device if `shard` is set.
    On one device it is streamed if it exceeds the `budget`, and otherwise stacked if that is an accelerator.
    """

    def __init__(
        self, weights: Model | Checkpoint, mesh: Mesh | None = None, *, shard: bool = False, budget: int | None = None
    ) -> None:
        if isinstance(weights, Model) and (shard or budget is not None):
            raise InputError("a Model is already in memory, so it takes no budget or shards: name its checkpoint")
        self.weights, self.spec, self.mesh, self.shard, self.budget = weights, weights.spec, mesh, shard, budget
        self._held: Model | Streaming | None = None
        self._upload: Upload | None = None  # while weights are on their way

    @functools.cached_property
    def _room(self) -> int:
        """The default depends on what is free, so it is settled once."""
        return default_budget() if self.budget is None else self.budget

    @functools.cached_property
    def streams(self) -> bool:
        return isinstance(self.weights, Checkpoint) and not self.mesh and not fits(self.weights, self._room)

    @property
    def held(self) -> Model | Streaming:
        """The weights, which may still be `Arriving`. Only a `compiled` program can take them."""
        if self._held is None:
            with _placing():
                self._held = self._place()
        return self.placed if self._upload and self._upload.done else self._held

    @property
    def placed(self) -> Model | Streaming:
        """The weights, once they have arrived. If a read fails, the next call begins again."""
        held = self.held if self._held is None else self._held
        if self._upload:
            try:
                held = self._held = arrived(held)
            except Exception:
                self._held = self._upload = None
                raise
            self._upload = None
        return held

    def _place(self) -> Model | Streaming:
        weights, mesh = self.weights, self.mesh
        if isinstance(weights, Model):
            return weights
        if self.streams:
            return Streaming(weights, self._room)
        if mesh:
            return read_model(weights, functools.partial(spread if self.shard else on_every_device, mesh=mesh))
        model, self._upload = start_model(weights, stacked=tiles().stacks)
        return model

    @property
    def stacked(self) -> Stacked | None:
        blocks = None if isinstance(held := self.held, Streaming) else held.blocks
        return blocks if isinstance(blocks, Stacked) else None

    def in_memory(self) -> Model:
        """The whole model on one device, whatever the budget. It is read again only if it is placed in another way."""
        if isinstance(self.weights, Checkpoint) and (self.streams or self.mesh or tiles().stacks):
            if not (self.mesh or fits(self.weights, None)):  # there is no room for both, so the other is read again
                self._held = self._upload = None
            with _placing():
                return arrived(start_model(self.weights, stacked=False)[0])
        return cast(Model, self.placed)

    def run(self, span: Span, state: State | None, options: Options) -> Pass:
        batch, time = span.tokens.shape
        options = options.for_call(self.spec, batch, time, state.capacity if state else time)
        current = self.embed(span, state, options)
        if options.uniform and self.stacked and (state is None or isinstance(state.blocks, Stacked)):
            self._scan(current, options, self.stacked)
        elif (
            self.takes_turns(options)
            and state is None
            and batch > (rows := rows_that_fit(self.spec, time, 0, batch * time))
        ):
            self._in_turns(current, options, rows)
        else:
            self.run_blocks(current, options, range(self.spec.layers))
        if options.record:
            record = self._at_ends(programs.head_record, self.spec.ends, options, current.stream, current.span)
            current.records.append(current.take(None, record))
        return current

    def takes_turns(self, options: Options) -> bool:
        """Whether a batch without a state may have more rows than fit in memory together."""
        return self.streams and options.uniform and not options.watch

    def run_tower(self, name: str, stream: Array, span: Span, options: Options) -> Pass:
        """Takes a stream of the tower's own width through its blocks, from position 0."""
        batch, time = span.tokens.shape
        options = options.for_call(self.spec, batch, time, time)
        stream, span = split_by_rows((stream, span), self.mesh)
        current = Pass(span, None, Flow(stream, {}), options)
        self.run_blocks(current, options, self.spec.places(name))
        return current

    def embed(self, span: Span, state: State | None, options: Options) -> Pass:
        if (self.spec.learned_positions or self.spec.limit) and (end := span.known_end):
            require_positions(self.spec, end)
        require_text_tokens(self.spec, span)
        span = split_by_rows(span, self.mesh)
        flow, record = self._call(programs.embedding, (self.spec.ends, options.dtype), self.at_ends(options), span)
        current = Pass(span, state, flow, options)
        current.take(None, record)
        return current

    def run_blocks(self, current: Pass, options: Options, places: Sequence[Place]) -> None:
        self.run_together([(current, options)], places)

    def run_together(
        self, passes: Sequence[tuple[Pass, Options]], places: Sequence[Place], *, again: bool = False
    ) -> None:
        """All go through one block before any goes through the next, so that a streamed block is read once.

        If the last block may be run `again`, it is kept until another is wanted.
        """
        tokens = sum(current.span.tokens.size for current, _ in passes)
        one_token = all(each.stream.shape[1] == 1 and not (own.residuals or own.hands_on) for each, own in passes)
        size = _blocks_at_once(len(places)) if one_token and not (self._waits or self.streams) else 1
        for group in (places[first : first + size] for first in range(0, len(places), size)):
            if isinstance(held := self.held, Streaming):
                weights = [held.block(at, tokens, again=again) for at in group]
            else:
                weights = list(map(held.weights_of, group))
            for current, options in passes:
                self._through(group, weights, current, options)
            del weights  # or streamed weights would outlive the reading of the next
        if isinstance(held := self.held, Streaming) and not again:
            held.release()

    def _through(self, group: Sequence[Place], weights: Sequence[Weights], current: Pass, options: Options) -> None:
        operands = [self.operands(at, own, options) for at, own in zip(group, weights, strict=True)]
        rows = current.flow, current.span, [current.state and current.state.blocks[cast(int, at)] for at in group]
        flow, effects = self._call(programs.blocks, tuple(map(self.spec.part, group)), operands, rows)
        current.flow = current.flow.then(flow)
        current.updates += tuple(state for state, _ in effects)
        current.records += [current.take(layer, record) for layer, (_, record) in zip(group, effects, strict=True)]
        current.residuals += [current.stream] * options.residuals

    def call_at(self, place: Place, program: Callable[..., Any], part: Any, options: Options, *rows: Any) -> Any:
        """Any program of one place's weights and hooks. A streamed block is kept until another is wanted."""
        if place is None:
            return self._at_ends(program, part, options, *rows)
        held = self.held
        weights = held.block(place, 0, again=True) if isinstance(held, Streaming) else held.weights_of(place)
        return self._call(program, part, self.operands(place, weights, options), rows)

    def _in_turns(self, current: Pass, options: Options, rows: int) -> None:
        """So many rows at a time under each block. The others cost only their streams."""
        passes = []
        for first in range(0, len(current.stream), rows):
            span, flow = jax.tree.map(operator.itemgetter(slice(first, first + rows)), (current.span, current.flow))
            passes.append((Pass(span, None, flow, options), options))
        self.run_together(passes, range(self.spec.layers))
        current.flow = Flow(jnp.concatenate([each.stream for each, _ in passes]), {})

    def hold_head(self) -> None:
        """For many calls of `logits` in a row. A streamed head is kept until a block is wanted, if there is room."""
        if isinstance(held := self.held, Streaming):
            held.hold_head()

    def _scan(self, current: Pass, options: Options, weights: Stacked) -> None:
        firsts = [stretch.layers[: stretch.period] for stretch in weights.stretches]
        periods = tuple(self.spec.blocks[layers.start : layers.stop] for layers in firsts)
        hooks = [[options.hooks_at(self.spec, layer) for layer in layers] for layers in firsts]
        rows = current.flow, current.span, current.state and current.state.blocks
        current.flow, current.updates = self._call(programs.scanned_blocks, periods, (weights, hooks), rows)

    def final_norm(self, stream: Array, span: Span, options: Options) -> Array:
        return self._at_ends(programs.final_norm, self.spec.ends, options, stream, span)

    def logits(self, stream: Array, span: Span, options: Options, *, normed: bool = False) -> Array:
        return self._at_ends(programs.logits, (self.spec.ends, normed), options, stream, span)[0]

    def logits_of_each(self, runs: Iterable[tuple[Array, Span, Options]]) -> Iterator[Array]:
        """Of normed streams. Like runs share one pass over a head that is unread, or that an accelerator must widen."""
        self.hold_head()
        if (outer := self.held.outer)[self.spec.head.role].in_memory and jax.default_backend() == "cpu":
            yield from (self.logits(*run, normed=True) for run in runs)
            return
        calls = ((self.operands(None, {}, options), normed, span) for normed, span, options in runs)
        for _, alike in itertools.groupby(calls, lambda call: (jax.tree.structure(call), call[1].dtype)):
            while group := list(itertools.islice(alike, MOST_SHARING_A_HEAD)):
                yield from self._call(programs.logits_of_each, self.spec.ends, outer, group)

    def all_logits(self, finished: Pass) -> Array:
        """Of a whole pass, which also gets what is captured in the head."""
        rows = finished.stream, finished.span
        logits, record = self._at_ends(programs.logits, (self.spec.ends, False), finished.options, *rows)
        finished.take(None, record)
        return logits

    def last_logits(self, finished: Pass) -> Array:
        """[batch, 1, vocab], at each row's last token. The head reads only those, unless a hook may want the rest."""
        span, options = finished.span, finished.options
        last = (span.lengths - 1).clip(0)
        if options.hooks_at(self.spec, None):
            return self.window(self.all_logits(finished), span, last, 1)[0]
        return self.logits(*self.window(finished.stream, span, last, 1), options)

    def write_logits(self, finished: Pass, into: np.ndarray) -> None:
        """Those of a pass of one row. A CPU writes them a tile at a time, since each fresh page of a copy is slow."""
        options, vocab, head = finished.options, self.spec.vocab, self.placed.outer[self.spec.head.role]
        size = min(tiles().logit_elements // finished.stream.shape[1], head.rows_at_once)
        if size >= vocab or jax.default_backend() != "cpu" or options.hooks_at(self.spec, None):
            into[:] = np.asarray(self.all_logits(finished))[0, : len(into)]
            return
        rows = self.final_norm(finished.stream, finished.span, options), finished.span
        at_ends, under_way = self.at_ends(options), deque[tuple[int, Array]]()
        for start in range(0, vocab, size):
            first = min(start, vocab - size)
            tile = self._call(programs.some_logits, (self.spec.ends, size), (at_ends, np.int32(first)), rows)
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
        full = jnp.full if isinstance(first, Tracer) else np.full
        first = split_by_rows(full(len(stream), first, np.int32), self.mesh)
        return programs.window(size, self.mesh, None, (stream, span, first))

    @property
    def _waits(self) -> bool:
        """Virtual CPU devices share a few threads, on which the gathers of two queued programs can block each other."""
        return bool(self.mesh) and self.shard and jax.default_backend() == "cpu"

    def _call(self, program: Callable[..., Any], part: Any, common: Any, rows: Any) -> Any:
        if isinstance(self.held, Streaming):
            return self.held.call(program, part, None, common, rows)
        results = program(part, self.mesh, common, rows)
        return jax.block_until_ready(results) if self._waits else results

    def _at_ends(self, program: Callable[..., Any], part: Any, options: Options, *rows: Any) -> Any:
        return self._call(program, part, self.at_ends(options), rows)

    def at_ends(self, options: Options) -> PartOperands:
        return self.operands(None, self.held.outer, options)

    def operands(self, place: Place, weights: Weights, options: Options) -> PartOperands:
        hooks = options.hooks_at(self.spec, place)
        numbered = (hooks and options.flips is not None) or getattr(self.spec.part(place), "numbered", False)
        layer = self.spec.layers if place is None else place.layer if isinstance(place, TowerLayer) else place
        return PartOperands(weights, hooks, np.int32(layer) if numbered else None)


@contextlib.contextmanager
def _placing() -> Iterator[None]:
    """Weights must not be narrowed, or traced by a caller's jit."""
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        yield


def _blocks_at_once(layers: int) -> int:
    """Equal groups, where the number allows it, share one program."""
    most = tiles().blocks_for_one_token
    return next((size for size in range(most, most // 2, -1) if layers % size == 0), most)
