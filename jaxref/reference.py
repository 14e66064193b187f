"""The stateful reference: one sequence, read a call at a time."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.boundary.tokens import as_sequence, positive
from jaxref.checkpoint.locate import ModelName
from jaxref.checkpoint.source import Source
from jaxref.errors import InputError, UnsupportedError
from jaxref.hooks.calls import Call, RoutingCall, table_of
from jaxref.hooks.modes import EXACT, Activations, Arithmetic, KVStorage, StateStorage
from jaxref.hooks.near_calls import ROW, NearCalls, closest_cut, tabulate
from jaxref.hooks.patches import Patch
from jaxref.hooks.sites import Site
from jaxref.kernels.precision import in_x64
from jaxref.loading.opening import bind, open_checkpoint
from jaxref.running.budget import parse_bytes
from jaxref.running.captures import Captures
from jaxref.running.executor import Pass
from jaxref.running.flips import check_flip
from jaxref.running.options import Options
from jaxref.running.reader import Reader
from jaxref.running.store import WeightStore
from jaxref.running.watching import Capture, Hooks, Watch
from jaxref.spec import Spec
from jaxref.state import State, check_state, init_state, require_room

REPLAY_CHUNK = 128  # margins are several arrays the size of every activation

Method = TypeVar("Method", bound=Callable[..., Any])


def _in_turn(method: Method) -> Method:
    """Threads that share a Reference take turns at its run."""

    @functools.wraps(method)
    def locked(self: "Reference", /, *arguments: Any, **keywords: Any) -> Any:
        with self._lock:
            return method(self, *arguments, **keywords)

    return cast(Method, locked)


class Reference:
    """A model that reads one sequence, a call at a time, and remembers what it has read.

    It computes in float64 whatever JAX's x64 flag is, and returns NumPy float64. Names and shapes are checked at once,
    and weights are read at the first step. A call that fails, or is interrupted, leaves the state as it was. States
    follow the loaded file's order of heads and rope pairs. Threads may share one, and their calls then take turns.

    Each `with_` method gives a new Reference with a copy of the flips, and leaves this one as it is. The new one is at
    position 0, except after `with_state`, and shares the loaded weights, except after `with_cache_budget`.

    Args:
        spec: The model's description, as from `jaxref.open`.
        source: Its tensors, from `jaxref.open`, a `MemorySource` or a `Source` of your own.

    Examples:
        >>> ref = jaxref.Reference.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> ref.step([504, 3575, 282, 4649, 314]).argmax()
    """

    def __init__(self, spec: Spec, source: Source) -> None:
        self._weights = WeightStore(*bind(spec, source), source)
        self._arithmetic = EXACT
        self._declared_context: int | None = None
        self._flips: frozenset[Call] = frozenset()
        self._watch = Watch()
        self._lock = threading.RLock()
        self.reset()

    @classmethod
    def load(
        cls,
        model: ModelName,
        *,
        overrides: Mapping[str, Any] | None = None,
        ignore_keys: Iterable[str] = (),
        skill: ModelName | None = None,
        adapter: ModelName | None = None,
    ) -> "Reference":
        """Opens a checkpoint as a Reference at position 0.

        Args:
            model: A folder, a file or a hub id.
            overrides: Other values for keys of the config, as in `jaxref.open`.
            ignore_keys: Keys of the config to leave out.
            skill: The `skill` folder that a bake wrote, to lay over the model.
            adapter: A PEFT LoRA, as a folder or a hub id.
        """
        checkpoint = open_checkpoint(model, overrides=overrides, ignore_keys=ignore_keys, skill=skill, adapter=adapter)
        return cls(checkpoint.spec, checkpoint.source)

    def __repr__(self) -> str:
        return f"Reference({self.spec.family}, position={self.position}, {self._arithmetic}, {len(self._flips)} flips)"

    @property
    def spec(self) -> Spec:
        """The model's description."""
        return self._weights.spec

    @property
    def arithmetic(self) -> Arithmetic:
        """The roundings in force."""
        return self._arithmetic

    @property
    def position(self) -> int:
        """How many tokens have been read."""
        return self._position

    @property
    @_in_turn
    @in_x64
    def state(self) -> State:
        """A copy of the state, as `forward` takes it: a batch of one. Its memories are the transposes of `memory`."""
        own = self._current_run().state if self._position or self._origin else None
        state = init_state(self.spec, 1, own.capacity if own else None, context=self._declared_context)
        if own is None:
            return state
        state = state.replace(position=jnp.copy(own.position), blocks=jax.tree.map(jnp.copy, tuple(own.blocks)))
        if self.spec.short_context is None or self._declared_context is not None:
            return state
        return state.replace(context=None, first_call=jnp.full(1, self._context or 0, jnp.int32))

    @_in_turn
    def reset(self) -> None:
        """Forgets the tokens and their calls. Flips and hooks stay."""
        self._origin: State | None = None  # that the run began with
        self._reads: list[np.ndarray] = []  # the tokens of each call since then
        self._position = 0
        self._context = self._declared_context
        self._passed_flips: frozenset[Call] = frozenset()  # those in force when the run passed them
        self._run: Reader | None = None
        self._replay: tuple[Reader, int] | None = None  # and how many reads it has had
        self._calls = np.zeros(0, ROW)

    @_in_turn
    @in_x64
    def fork(self) -> "Reference":
        """Gives a Reference at the same position, which goes on by itself.

        It shares the weights and copies the state. `copy.copy` and `copy.deepcopy` do the same.
        """
        fork = self._variant()
        fork._origin, fork._reads, fork._position = self._origin, list(self._reads), self._position
        fork._context, fork._passed_flips = self._context, self._passed_flips
        fork._run = self._current_run().fork() if self._reads else None
        return fork

    def __copy__(self) -> "Reference":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Reference":
        return self.fork()

    def step(self, tokens: Any) -> np.ndarray:
        """Reads tokens, and gives the logits after the last of them.

        Args:
            tokens: One id, or several: [time].

        Returns:
            The logits, [vocab].
        """
        return self._read(tokens, self._watch, every=False)[0][-1]

    def step_every(self, tokens: Any) -> np.ndarray:
        """Reads tokens, and gives the logits after each of them.

        Args:
            tokens: One id, or several: [time].

        Returns:
            The logits, [time, vocab]. Row i predicts the token after `tokens[i]`.
        """
        return self._read(tokens, self._watch, every=True)[0]

    def capture(self, tokens: Any, pattern: Capture) -> Captures:
        """Reads tokens as `step` does, and gives values from inside the model.

        Args:
            tokens: One id, or several: [time].
            pattern: A name from `jaxref.sites`, a shell-style pattern, or a list of them.

        Returns:
            The values by name, each as a batch of one. Attention's columns end at the tokens that have been read.

        Examples:
            >>> ref.capture([504, 3575, 282], "*.mixer.pattern")["3.mixer.pattern"].shape
            (1, 9, 3, 3)
        """
        return self._read(tokens, self._watch.then(Watch.of(self.spec, capture=pattern)), every=False)[1]

    @_in_turn
    def cached(self, layer: int) -> tuple[np.ndarray, np.ndarray]:
        """Gives a copy of a layer's cache.

        Args:
            layer: The layer's number, from 0.

        Returns:
            The keys and the values, each [positions, key heads * dim]. What the layer lacks is an empty array: latent
            attention has keys only.
        """

        def rows(name: str) -> np.ndarray:
            if (stored := self._state_array(layer, name)) is None:
                return np.zeros((0, 0))
            return (
                stored[:, : self.position].swapaxes(0, 1).reshape(self.position, len(stored) * stored.shape[2]).copy()
            )

        return rows("keys"), rows("values")

    @_in_turn
    def memory(self, layer: int) -> np.ndarray:
        """Gives a copy of the memory of a gated-delta or Mamba-2 layer.

        A `State` and the `memory` site hold its transpose. With square heads, nothing but the values tells them apart.

        Args:
            layer: The layer's number, from 0.

        Returns:
            The memory, [value heads, value dim, key dim], or an empty array for another kind of layer.
        """
        memory = self._state_array(layer, "memory")
        return np.zeros((0, 0, 0)) if memory is None else memory.swapaxes(1, 2).copy()

    @_in_turn
    def conv(self, layer: int) -> np.ndarray:
        """Gives a copy of the last inputs of a layer's convolution.

        Args:
            layer: The layer's number, from 0.

        Returns:
            The inputs, [taps - 1, channels], oldest first, or an empty array if the layer has no convolution.
        """
        ring = self._state_array(layer, "ring")
        return np.zeros((0, 0)) if ring is None else ring.copy()

    def with_activations(self, mode: Activations | str) -> "Reference":
        """Gives a Reference that rounds the vectors that matrices read, as a quantised engine does.

        Args:
            mode: A mode such as "int8", "ggml", "fp8" or "nvfp4".
        """
        return self._variant(_arithmetic=replace(self._arithmetic, activations=mode))

    def with_kv_storage(self, mode: KVStorage | str) -> "Reference":
        """Gives a Reference that rounds keys and values as it stores them.

        Args:
            mode: A mode such as "f16", "fp8" or "q8_0,q4_0+rotated".
        """
        return self._variant(_arithmetic=replace(self._arithmetic, kv=mode))

    def with_state_storage(self, mode: StateStorage | str) -> "Reference":
        """Gives a Reference that rounds recurrent memories after each token.

        Args:
            mode: "exact" or "bf16".
        """
        return self._variant(_arithmetic=replace(self._arithmetic, state=mode))

    def with_cache_budget(self, budget: int | str) -> "Reference":
        """Gives a Reference that keeps only so much tensor data in memory, and streams the rest from disk.

        Args:
            budget: A number of bytes, or a size such as "2GiB". States and activations come on top.
        """
        return self._variant(_weights=replace(self._weights, budget=parse_bytes(budget)))

    def with_context(self, length: int) -> "Reference":
        """Gives a Reference that refuses to read more than so many tokens. Otherwise the caches grow as needed.

        LongRope has two sets of factors, and a run uses one throughout: the long set if its context exceeds the model's
        original one. With no declared context, the length of the first call chooses, and a run that began with the
        short set cannot outgrow it.

        Args:
            length: The context: how many tokens the run may read in all.
        """
        return self._variant(_declared_context=positive("the context", length))

    def with_hooks(self, hooks: Hooks) -> "Reference":
        """Gives a Reference that changes values inside the model in every call.

        Args:
            hooks: Functions by the names or patterns of sites, as in `jaxref.forward`. They apply after any hooks that
                this Reference has.
        """
        return self._variant(_watch=self._watch.then(Watch.of(self.spec, hooks)))

    @in_x64
    def with_state(self, state: State) -> "Reference":
        """Gives a Reference that goes on from a copy of a state.

        Args:
            state: One row in float64, as from `Reference.state` or `jaxref.forward`.
        """
        if not isinstance(state, State) or np.shape(state.position) != (1,) or state.dtype != np.float64:
            raise InputError("with_state takes a State of one row in float64, as from Reference.state or forward")
        check_state(self.spec, state)
        if not 0 <= (position := int(state.position[0])) <= state.capacity:
            raise InputError(f"the state's position, {position}, does not lie within its capacity of {state.capacity}")
        declared = self._declared_context if self.spec.short_context is None else state.context
        variant = self._variant(_declared_context=declared)
        variant._origin, variant._position = jax.tree.map(jnp.array, state), position
        if declared is None and position:
            variant._context = position if state.first_call is None else int(state.first_call[0])
        return variant

    def near_calls(self) -> NearCalls:
        """Lists the decisions so far that a slightly different run could make the other way.

        Stepping records nothing, so this runs the tokens again.

        Returns:
            A sequence of `RoundingCall` and `RoutingCall`, by position, then layer, then order of computation.
        """
        return NearCalls(self._all_calls(), self.spec.calls)

    def closest_routing(self) -> RoutingCall | None:
        """Gives the router's decision of least margin so far, near or not, or None if no expert was passed over."""
        return closest_cut(self._all_calls())

    @_in_turn
    def flip(self, call: Call) -> None:
        """Takes a decision the other way whenever the run next passes it, which is usually after `reset`.

        Args:
            call: A `RoundingCall` or a `RoutingCall`, as from `near_calls`. Its margin is not read.
        """
        check_flip(self.spec, self._weights.info_of, self._arithmetic, call)
        if self._declared_context is not None and call.position >= self._declared_context:
            raise InputError(f"cannot flip {call}: the declared context is {self._declared_context} tokens")
        self._flips |= {call}

    def flip_routing(self, call: RoutingCall) -> None:
        """Keeps the first expert passed over in place of the last one kept, whenever the run next gets there.

        Args:
            call: The layer and the position, as from `closest_routing`.
        """
        if not isinstance(call, RoutingCall):
            raise InputError(f"flip_routing takes a RoutingCall, not {call!r}")
        self.flip(call)

    def _variant(self, **changes: Any) -> "Reference":
        variant = object.__new__(type(self))
        vars(variant).update(vars(self) | changes, _lock=threading.RLock())
        variant.reset()
        return variant

    def _options(
        self, context: int, flips: frozenset[Call], watch: Watch, end: int, *, record: bool = False
    ) -> Options:
        """For a call that ends at the position `end`."""
        watch = watch.through(self.spec, functools.partial(_with_keys_up_to, end))
        return Options(context, arithmetic=self._arithmetic, flips=_on_device(flips), record=record, watch=watch)

    @_in_turn
    @in_x64
    def _read(self, tokens: Any, watch: Watch, *, every: bool) -> tuple[np.ndarray, Captures]:
        tokens = as_sequence(tokens, self.spec.vocab)
        start, end, context = self._position, self._position + len(tokens), self._context or len(tokens)
        require_room(self.spec, self._declared_context, context, end, "with_context({})")
        options, run, passes = self._options(context, self._flips, watch, end), self._current_run(), list[Pass]()
        if every or watch.reaches_head:
            logits = np.empty((len(tokens), self.spec.vocab))
            for offset, finished in run.read([tokens], options):
                run.executor.write_logits(finished, logits[offset : offset + finished.stream.shape[1]])
                passes = [finished]
        else:
            logits = run.next_logits([tokens], options, passes.append if watch else None)
        captures = Captures(watch.trimmed(self.spec, passes[0].captured, len(tokens), end) if watch else {})
        self._context, self._position = context, end
        self._passed_flips |= {call for call in self._flips if start <= call.position < end}
        self._reads.append(tokens)
        return logits, captures

    def _new_run(self) -> Reader:
        run = Reader(self._weights.executor)
        if self._origin is not None:
            run.start_from(self._origin)
        return run

    def _replayed(self, run: Reader, reads: list[np.ndarray], *, record: bool = False) -> Iterator[Pass]:
        """Hooks must see the same calls again. Otherwise they are one."""
        for tokens in reads if self._watch or not reads else [np.concatenate(reads)]:
            end = int(run.positions.max()) + len(tokens)
            options = self._options(self._context or 0, self._passed_flips, self._watch, end, record=record)
            yield from (finished for _, finished in run.read([tokens], options, REPLAY_CHUNK if record else None))

    def _current_run(self) -> Reader:
        if self._run is None or not self._run.intact or self._run.positions.max() != self._position:
            run = self._new_run()
            for _ in self._replayed(run, self._reads):  # an interrupt cost the buffers, and the tokens bring them back
                pass
            self._run = run
        return self._run

    @in_x64
    def _state_array(self, layer: int, name: str) -> np.ndarray | None:
        """A field of the mixer's state, without the batch's axis."""
        if isinstance(layer, bool) or not isinstance(layer, int | np.integer) or not 0 <= layer < self.spec.layers:
            raise InputError(f"there is no layer {layer!r}: the model has layers 0 to {self.spec.layers - 1}")
        block, state = self.spec.blocks[layer], self._current_run().state if self._position or self._origin else None
        own = state.blocks[layer] if state else block.init_state(self.spec.width, 1, 0, np.dtype(np.float64))
        fields = (getattr(part, name, None) for part in (own.cache, own.delta, *own.others.values()))
        return next((np.asarray(each)[0] for each in fields if isinstance(each, Array | np.ndarray)), None)

    @_in_turn
    @in_x64
    def _all_calls(self) -> np.ndarray:
        """Stepping records nothing. The tokens that have no margins yet are run again, here."""
        if not self._reads:
            return self._calls
        (run, done), self._replay = self._replay or (self._new_run(), 0), None
        tables = [
            tabulate((record.values() for record in each.records), int(each.span.start[0]), int(each.span.lengths[0]))
            for each in self._replayed(run, self._reads[done:], record=True)
        ]
        self._calls, self._replay = (
            np.concatenate([self._calls[: None if done else 0], *tables]),
            (run, len(self._reads)),
        )
        return self._calls


def _with_keys_up_to(end: int, site: Site, patch: Patch, value: Array) -> Array:
    """A hook sees the keys that have been read, as a capture does, and not the cache's empty rows."""
    shape = site.shape(1, value.shape[site.time_axis], end)
    read = tuple(map(slice, shape))
    return patch(value) if shape == value.shape else value.at[read].set(patch(value[read]))


def setting_of(reference: Reference) -> tuple[WeightStore, Arithmetic, int | None]:
    """Its weights, its roundings and its declared context, for `check`."""
    if reference._watch:
        raise UnsupportedError("check holds an engine to the model itself, so it takes no Reference that has hooks")
    return reference._weights, reference._arithmetic, reference._declared_context


@functools.lru_cache(maxsize=8)
def _on_device(flips: frozenset[Call]) -> Array:
    return jax.device_put(table_of(flips))
