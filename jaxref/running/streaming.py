"""Runs a model that is larger than its budget, by reading each weight when it is needed."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.checkpoint.source import Source
from jaxref.hooks.arithmetic import Controls
from jaxref.layers import block
from jaxref.layers.block import Midway
from jaxref.layers.experts import ROUTED
from jaxref.layers.ngram import ngram_rows
from jaxref.loading.layout import Layout
from jaxref.model import Model, check_tied_copy, read_weights
from jaxref.precision import in_x64
from jaxref.running.allocator import return_freed_memory
from jaxref.running.budget import default_budget, held_bytes, is_sliced, model_bytes, plan_streaming
from jaxref.running.compiling import compiled
from jaxref.running.executor import Driver, Options, Pass, Resident, Results, embed, run_block
from jaxref.spec import Block, Experts, Spec
from jaxref.state import Span
from jaxref.weights.matrix import Matrix, Weights

FEWEST_HEAD_ROWS = 64

_mix_and_route = compiled(block.mix_and_route, "spec")
_visit_experts = compiled(block.visit_experts, "spec")
_finish = compiled(block.finish, "spec")


@dataclass(frozen=True)
class WeightStore:
    """A source under a budget. Nothing is read until `driver` is first used."""

    spec: Spec
    layout: Layout
    source: Source
    budget: int | None = None

    @functools.cached_property
    @in_x64
    def driver(self) -> Driver:
        budget = default_budget() if self.budget is None else self.budget
        if model_bytes(self.layout, self.source) <= budget:
            return Resident(Model.from_source(self.spec, self.source))
        return Streaming(self.spec, self.layout, self.source, budget)

    def kind_of(self, layer: int | None, role: str) -> str:
        return self.layout.of(layer)[role].kind(self.source)


class Streaming(Driver):
    def __init__(self, spec: Spec, layout: Layout, source: Source, budget: int) -> None:
        return_freed_memory()
        check_tied_copy(layout, source)
        self.spec, self._layout, self._source = spec, layout, source
        self._plan = plan_streaming(layout, source, budget)
        self._head = layout.outer["embedding" if spec.head.tied else "head"]
        self._kept: dict[int, Weights] = {}
        self.head_kind = self._head.kind(source)
        self.head_weights = jax.device_put(self._read_trunk(None))

    def settled(self, results: Results) -> Results:
        return jax.block_until_ready(results)

    def embed(self, span: Span, dtype: np.dtype) -> Array:
        table, _, rows = self._read_rows(None, "embedding", np.asarray(span.tokens))
        return embed(table, rows, self.spec.embedding_scale, self.spec.streams, dtype)

    def head_slices(self) -> Iterator[tuple[int, Matrix]]:
        row_bytes = self._head.held_bytes(self._source) // self.spec.vocab
        size = max(self._plan.slice_bytes // row_bytes, FEWEST_HEAD_ROWS)
        slices = [np.arange(start, min(start + size, self.spec.vocab)) for start in range(0, self.spec.vocab, size)]
        readers = [functools.partial(self._head.read, self._source, rows) for rows in slices]
        return zip((int(rows[0]) for rows in slices), self._in_turn(readers), strict=True)

    def run_blocks(self, passes: Sequence[Pass], options: Options, layers: range) -> None:
        blocks = self._in_turn([functools.partial(self._read_block, layer) for layer in layers])
        for layer in layers:
            weights = next(blocks)
            if layer < self._plan.kept_layers:
                self._kept[layer] = weights
            self._run_block(layer, weights, passes, options)
            del weights  # or it would outlive the reading of the next

    def _run_block(self, layer: int, weights: Weights, passes: Sequence[Pass], options: Options) -> None:
        spec, controls = self.block_and_controls(layer, options)

        def arguments(each: Pass) -> tuple:
            own = weights | self._ngram_table(layer, each) if spec.ngram and layer not in self._kept else weights
            return spec, own, each.state_of(layer), each.stream, each.span, controls

        if layer in self._kept or not isinstance(spec.feed_forward, Experts):
            for each in passes:
                each.accept(self.settled(run_block(*arguments(each))), options)
            return
        midways = [self.settled(_mix_and_route(*arguments(each))) for each in passes]
        midways = self._through_experts(layer, spec, midways, [each.span for each in passes], controls)
        for each, midway in zip(passes, midways, strict=True):
            each.accept(self.settled(_finish(spec, weights, midway, each.span, controls)), options)

    def _through_experts(
        self, layer: int, spec: Block, midways: list[Midway], spans: list[Span], controls: Controls
    ) -> list[Midway]:
        """Reads the experts that some token chose, a few at a time."""
        routed = spec.feed_forward
        assert isinstance(routed, Experts)
        stacks = {role: at for role, at in self._layout.blocks[layer].items() if role.startswith(ROUTED)}
        chosen = np.unique(np.concatenate([np.ravel(midway.routes.experts) for midway in midways if midway.routes]))
        chosen = chosen[chosen >= 0] if chosen[-1] >= 0 else np.zeros(1, np.int32)
        fitting = max(1, self._plan.slice_bytes * routed.count // held_bytes(stacks, self._source))
        size = min(fitting, routed.count, 1 << (len(chosen) - 1).bit_length())
        groups = [chosen[start : start + size] for start in range(0, len(chosen), size)]

        def read(group: np.ndarray) -> tuple[Weights, np.ndarray]:
            # A short group is filled up with experts that no token visits, so that it compiles nothing new.
            filling = size - len(group)
            weights = {role: _pad_first_axis(at.read(self._source, group), filling) for role, at in stacks.items()}
            return weights, np.pad(group, (0, filling), constant_values=-1).astype(np.int32)

        for weights, held in self._in_turn([functools.partial(read, group) for group in groups]):
            pairs = zip(midways, spans, strict=True)
            midways = [
                self.settled(_visit_experts(spec, weights, midway, span, controls, held)) for midway, span in pairs
            ]
            del weights
        return midways

    def _ngram_table(self, layer: int, each: Pass) -> Weights:
        ngram, state = self.spec.blocks[layer].ngram, each.state_of(layer)
        assert ngram
        before = (
            state.ngram.tokens
            if state and state.ngram
            else jnp.full((len(each.stream), ngram.size - 1), ngram.boundary_token)
        )
        table, numbers, _ = self._read_rows(
            layer, "ngram_table", np.asarray(ngram_rows(ngram, before, each.span.tokens))
        )
        return {"ngram_table": table, "ngram_row_numbers": numbers}

    def _read_rows(self, layer: int | None, role: str, ids: np.ndarray) -> tuple[Matrix, np.ndarray, np.ndarray]:
        """A table of just these rows, padded to one row an id; their sorted numbers; and each id's place in it."""
        numbers, places = np.unique(ids, return_inverse=True)
        placement = self._layout.of(layer)[role]
        filling = ids.size - len(numbers)
        table = _pad_first_axis(placement.read(self._source, numbers), filling)
        return table, np.pad(numbers, (0, filling), mode="edge"), places.reshape(ids.shape).astype(np.int32)

    def _read_trunk(self, layer: int | None) -> Weights:
        placements = self._layout.of(layer)
        return read_weights({role: at for role, at in placements.items() if not is_sliced(role)}, self._source)

    def _read_block(self, layer: int) -> Weights:
        if layer >= self._plan.kept_layers:
            return self._read_trunk(layer)
        return self._kept.get(layer) or read_weights(self._layout.blocks[layer], self._source)

    def _in_turn(self, readers: Sequence[Callable[[], Any]]) -> Iterator[Any]:
        """Each reader's result, on the device. The next is read while the caller works, if the budget has room."""
        if not self._plan.read_ahead:
            yield from (jax.device_put(read()) for read in readers)
            return
        with ThreadPoolExecutor(1) as pool:
            pending = [pool.submit(readers[0])]
            for following in [*readers[1:], lambda: None]:
                ready = [jax.device_put(pending.pop().result())]
                pending.append(pool.submit(following))
                yield ready.pop()  # so that this frame does not keep it


def _pad_first_axis(weight: Any, filling: int) -> Any:
    if not filling:
        return weight
    return jax.tree.map(
        lambda array: np.concatenate([array, np.zeros((filling, *array.shape[1:]), array.dtype)]), weight
    )
