"""The stateful reference: one sequence, read a call at a time."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxref.checkpoint.locate import ModelName
from jaxref.checkpoint.source import Source
from jaxref.errors import CapacityError, InputError
from jaxref.hooks.calls import Call, RoutingCall, table_of
from jaxref.hooks.decisions import check_flip
from jaxref.hooks.modes import EXACT, Activations, Arithmetic, KVStorage, StateStorage
from jaxref.hooks.near_calls import ROW, NearCalls, closest_cut, tabulate
from jaxref.kernels.tiles import tiles
from jaxref.layers.rope import long_rope
from jaxref.loading.opening import bind, open_checkpoint
from jaxref.precision import in_x64
from jaxref.running.budget import parse_bytes
from jaxref.running.executor import Driver, Options, Pass
from jaxref.running.reader import SequenceRun
from jaxref.running.streaming import WeightStore
from jaxref.spec import Spec
from jaxref.state import BlockState, init_block_state, positive
from jaxref.tokens import as_sequence

REPLAY_CHUNK = 128  # margins are several arrays the size of every activation


class Reference:
    """Computes in float64 whatever the caller's x64 flag is, and returns NumPy float64.

    Weights are read at the first step. A call that fails leaves the state as it was.

    >>> ref = jaxref.Reference.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> ref.step([504, 3575, 282, 4649, 314]).argmax()
    """

    def __init__(self, spec: Spec, source: Source) -> None:
        self._weights = WeightStore(*bind(spec, source), source)
        self._arithmetic = EXACT
        self._declared_context: int | None = None
        self._flips: frozenset[Call] = frozenset()
        self.reset()

    @classmethod
    def load(
        cls, model: ModelName, *, overrides: Mapping[str, Any] | None = None, ignore_keys: Iterable[str] = ()
    ) -> "Reference":
        """From a folder, a file or a hub id. The keywords are those of `jaxref.open`."""
        checkpoint = open_checkpoint(model, overrides=overrides, ignore_keys=ignore_keys)
        return cls(checkpoint.spec, checkpoint.source)

    def __repr__(self) -> str:
        return f"Reference({self.spec.family}, position={self.position}, {self._arithmetic}, {len(self._flips)} flips)"

    @property
    def spec(self) -> Spec:
        return self._weights.spec

    @property
    def arithmetic(self) -> Arithmetic:
        return self._arithmetic

    @property
    def position(self) -> int:
        """How many tokens have been read."""
        return len(self._tokens)

    def reset(self) -> None:
        """Forgets the tokens and their calls. Flips stay."""
        self._tokens: list[int] = []
        self._context = self._declared_context
        self._passed_flips: frozenset[Call] = frozenset()  # those in force when the run passed them
        self._run: SequenceRun | None = None
        self._replay: SequenceRun | None = None
        self._calls = np.zeros(0, ROW)

    @in_x64
    def fork(self) -> "Reference":
        """A Reference at the same position, which goes on by itself. It shares the weights and copies the state."""
        fork = self._variant()
        fork._tokens, fork._context, fork._passed_flips = list(self._tokens), self._context, self._passed_flips
        fork._run = self._current_run().fork() if self._tokens else None
        return fork

    def __copy__(self) -> "Reference":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Reference":
        return self.fork()

    def step(self, tokens: Any) -> np.ndarray:
        """Reads one token or several, and gives the logits after the last: [vocab]."""
        return self._read(tokens, every=False)[-1]

    def step_every(self, tokens: Any) -> np.ndarray:
        """Reads the tokens, and gives the logits after each: [tokens, vocab]."""
        return self._read(tokens, every=True)

    def cached(self, layer: int) -> tuple[np.ndarray, np.ndarray]:
        """The keys and the values, each [positions, width]. Empty where the layer has none."""
        cache = self._block_state(layer).cache

        def rows(stored: Array | None) -> np.ndarray:
            if stored is None:
                return np.zeros((0, 0))
            filled = np.asarray(stored)[0, :, : self.position]
            return filled.swapaxes(0, 1).reshape(self.position, filled.shape[0] * filled.shape[2]).copy()

        return rows(cache.keys if cache else None), rows(cache.values if cache else None)

    def memory(self, layer: int) -> np.ndarray:
        """A gated-delta memory, [value heads, value dim, key dim]. Empty for other layers."""
        delta = self._block_state(layer).delta
        return np.asarray(delta.memory)[0].swapaxes(1, 2).copy() if delta else np.zeros((0, 0, 0))

    def conv(self, layer: int) -> np.ndarray:
        """A gated-delta layer's last convolution inputs, [taps - 1, channels], oldest first. Empty for other layers."""
        delta = self._block_state(layer).delta
        return np.array(delta.ring)[0] if delta else np.zeros((0, 0))

    def with_activations(self, mode: Activations | str) -> "Reference":
        """Rounds what quantised weights read: "exact", "int8", "int8_two_pass" or "ggml"."""
        return self._variant(_arithmetic=replace(self._arithmetic, activations=mode))

    def with_kv_storage(self, mode: KVStorage | str) -> "Reference":
        """Rounds keys and values as they are stored: "exact", "f16", "bf16" or "q8_0"."""
        return self._variant(_arithmetic=replace(self._arithmetic, kv=mode))

    def with_state_storage(self, mode: StateStorage | str) -> "Reference":
        """Rounds gated-delta memories after each token: "exact" or "bf16"."""
        return self._variant(_arithmetic=replace(self._arithmetic, state=mode))

    def with_cache_budget(self, budget: int | str) -> "Reference":
        """Keeps at most this many bytes of tensor data in memory, and streams the rest."""
        return self._variant(_weights=replace(self._weights, budget=parse_bytes(budget)))

    def with_context(self, length: int) -> "Reference":
        """Declares how long the run may grow. LongRope chooses its factors by this."""
        return self._variant(_declared_context=positive("the context", length))

    def near_calls(self) -> NearCalls:
        """The decisions so far that a slightly different run could make the other way, in order."""
        return NearCalls(self._all_calls())

    def closest_routing(self) -> RoutingCall | None:
        """The routing cut of least margin so far, near or not. None if there was no cut."""
        return closest_cut(self._all_calls())

    def flip(self, call: Call) -> None:
        """Takes a decision the other way whenever the run next passes it: usually after `reset`."""
        check_flip(self.spec, self._weights.kind_of, self._arithmetic, call)
        if self._declared_context is not None and call.position >= self._declared_context:
            raise InputError(f"cannot flip {call}: the declared context is {self._declared_context} tokens")
        self._flips |= {call}

    def flip_routing(self, call: RoutingCall) -> None:
        """Keeps the first expert passed over in place of the last one kept."""
        if not isinstance(call, RoutingCall):
            raise InputError(f"flip_routing takes a RoutingCall, not {call!r}")
        self.flip(call)

    def _variant(self, **changes: Any) -> "Reference":
        variant = object.__new__(type(self))
        vars(variant).update(vars(self) | changes)
        variant.reset()
        return variant

    @property
    def _driver(self) -> Driver:
        return self._weights.driver

    def _options(self, context: int, flips: frozenset[Call], *, record: bool = False) -> Options:
        return Options(context, arithmetic=self._arithmetic, flips=_on_device(flips), record=record)

    @in_x64
    def _read(self, tokens: Any, *, every: bool) -> np.ndarray:
        tokens = as_sequence(tokens, self.spec.vocab)
        start, end = self.position, self.position + len(tokens)
        context = self._context or len(tokens)
        self._check_room(context, end)
        options, run = self._options(context, self._flips), self._current_run()
        logits, done = np.empty((len(tokens) if every else 1, self.spec.vocab)), 0

        def take_logits(finished: Pass, length: int) -> None:
            nonlocal done
            if every:
                logits[done : done + length] = np.asarray(
                    run.driver.logits(finished.stream, finished.span.start, options)
                )[0, :length]
            elif done + length == len(tokens):
                logits[:] = np.asarray(run.driver.logits(*finished.last(), options))[0]
            done += length

        run.read(tokens, options, tiles().chunk, take_logits)
        self._context = context
        self._passed_flips |= {call for call in self._flips if start <= call.position < end}
        self._tokens += tokens.tolist()
        return logits

    def _check_room(self, context: int, end: int) -> None:
        if self._declared_context is not None:
            if end > context:
                raise CapacityError(f"the cache is full: {end} tokens exceed the declared context of {context}")
            return
        for tables in filter(None, map(long_rope, self.spec.blocks)):
            if context <= tables.original_context < end:
                raise CapacityError(
                    f"this run began with LongRope's short factors, which hold for {tables.original_context} tokens. "
                    f"To reach {end}, declare a context from the start, as in with_context({end})"
                )

    def _current_run(self) -> SequenceRun:
        if self._run is None or not self._run.intact or self._run.position != self.position:
            run = SequenceRun(self._driver)
            if self._context and self._tokens:  # an interrupt cost the buffers, and the tokens bring them back
                options = self._options(self._context, self._passed_flips)
                run.read(np.array(self._tokens, np.int32), options, tiles().chunk, lambda *_: None)
            self._run = run
        return self._run

    @in_x64
    def _block_state(self, layer: int) -> BlockState:
        if isinstance(layer, bool) or not isinstance(layer, int | np.integer) or not 0 <= layer < self.spec.layers:
            raise InputError(f"there is no layer {layer!r}: the model has layers 0 to {self.spec.layers - 1}")
        if self._tokens and (state := self._current_run().state):
            return state.blocks[layer]
        return init_block_state(self.spec.blocks[layer], self.spec.width, 1, 0, np.dtype(np.float64))

    @in_x64
    def _all_calls(self) -> np.ndarray:
        """Stepping records nothing. The tokens that have no margins yet are run again, here."""
        if self._context is None or not self._tokens:
            return self._calls
        replay, self._replay = self._replay, None
        if replay is None:
            replay, self._calls = SequenceRun(self._driver), self._calls[:0]

        def table(finished: Pass, length: int) -> np.ndarray:
            return tabulate((record.values() for record in finished.records), int(finished.span.start[0]), length)

        options = self._options(self._context, self._passed_flips, record=True)
        tables = replay.read(np.array(self._tokens[replay.position :], np.int32), options, REPLAY_CHUNK, table)
        self._calls, self._replay = np.concatenate([self._calls, *tables]), replay
        return self._calls


def setting_of(reference: Reference) -> tuple[WeightStore, Arithmetic, int | None]:
    """Its weights, its roundings and its declared context, for `check`."""
    return reference._weights, reference._arithmetic, reference._declared_context


@functools.lru_cache(maxsize=8)
def _on_device(flips: frozenset[Call]) -> Array:
    return jax.device_put(table_of(flips))
