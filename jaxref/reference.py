"""The stateful reference: one sequence, read a call at a time."""

import contextlib
import copy
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar, cast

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
from jaxref.kernels.span import Span
from jaxref.loading.checkpoint import Checkpoint
from jaxref.loading.opening import open_checkpoint
from jaxref.model import Model
from jaxref.running.budget import parse_bytes
from jaxref.running.captures import Captures
from jaxref.running.executor import Executor, Pass
from jaxref.running.flips import check_flip
from jaxref.running.images import Seen, see
from jaxref.running.options import Options
from jaxref.running.placeholders import Images, placeholder_of, require_agreement
from jaxref.running.reader import Reader
from jaxref.running.sharding import unsplit
from jaxref.running.watching import Capture, Hooks, Watch
from jaxref.spec import Spec
from jaxref.state import State, check_state, init_state, require_room
from jaxref.text import tokenizer
from jaxref.text.tokenizer import Tokenizer

REPLAY_CHUNK = 128  # margins are several arrays the size of every activation
Read = tuple[np.ndarray, Seen | None]  # the tokens of one call, and its images


class Setup(NamedTuple):
    """A model, and how it is to be run."""

    executor: Executor
    arithmetic: Arithmetic = EXACT
    context: int | None = None
    watch: Watch = Watch()
    flips: frozenset[Call] = frozenset()

    def rounding(self, arithmetic: Arithmetic) -> Arithmetic:
        """Its own roundings, with those that a call asks for."""
        asked = {name: mode for name, mode in vars(arithmetic).items() if mode != "exact"}
        for name, mode in asked.items():
            if (own := getattr(self.arithmetic, name)) not in ("exact", mode):
                raise InputError(f"the Reference has {name} set to {own}, and the call asks for {mode}")
        return replace(self.arithmetic, **asked) if asked else self.arithmetic

    def watching(self, hooks: Hooks | None, capture: Capture | None = None) -> Watch:
        return self.watch.then(Watch.of(self.executor.spec, hooks, capture))


SETTINGS = "roundings", "context", "hooks", "flips", "budget"


def resolve(model: "AnyModel", caller: str, takes: Iterable[str] = SETTINGS, **opening: Any) -> Setup:
    """What every public function makes of its model. No weight is read.

    A Reference's `SETTINGS` are refused unless the caller `takes` them. `opening` is for `open_checkpoint`.
    """
    if isinstance(model, str | os.PathLike):
        return Setup(Executor(open_checkpoint(model, **opening)))
    if not isinstance(model, Model | Reference):
        raise InputError(f"{caller} needs a model's name, a Model or a Reference; got a {type(model).__name__}")
    if given := [name for name, value in opening.items() if value]:
        raise InputError(f"a {type(model).__name__} is already loaded, so it takes no {' or '.join(given)}")
    if isinstance(model, Model):
        return Setup(Executor(unsplit(model)))
    setup = model._setup
    has = setup.arithmetic != EXACT, setup.context, setup.watch, setup.flips, setup.executor.budget is not None
    if unused := [name for name, is_set in zip(SETTINGS, has, strict=True) if is_set and name not in takes]:
        raise UnsupportedError(f"{caller} takes no Reference that has {' or '.join(unused)}, which it could not use")
    return setup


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
        self._begin(Setup(Executor(Checkpoint.of(spec, source))))

    def _begin(self, setup: Setup) -> Self:
        self._setup, self._lock = setup, threading.RLock()  # threads that share a Reference take turns
        self.reset()
        return self

    @classmethod
    def load(
        cls,
        model: "AnyModel",
        *,
        overrides: Mapping[str, Any] | None = None,
        ignore_keys: Iterable[str] = (),
        skill: ModelName | None = None,
        adapter: ModelName | None = None,
        drafter: bool | ModelName = False,
        mmproj: ModelName | None = None,
    ) -> "Reference":
        """Gives a Reference at position 0.

        Args:
            model: A folder, a file or a hub id. Or a `Model` or a `Reference`, whose weights it then shares.
            overrides: Other values for keys of the config, as in `jaxref.open`.
            ignore_keys: Keys of the config to leave out.
            skill: The `skill` folder that a bake wrote, to lay over the model.
            adapter: A PEFT LoRA, as a folder or a hub id.
            drafter: As in `jaxref.load`.
            mmproj: The GGUF that holds a GGUF model's vision tower, as in `jaxref.open`.
        """
        added: dict[str, Any] = {"skill": skill, "adapter": adapter, "drafter": drafter, "mmproj": mmproj}
        setup = resolve(model, "Reference.load", overrides=overrides, ignore_keys=ignore_keys, **added)
        return object.__new__(cls)._begin(setup)

    def __repr__(self) -> str:
        flips = len(self._setup.flips)
        return f"Reference({self.spec.family}, position={self.position}, {self.arithmetic}, {flips} flips)"

    @property
    def spec(self) -> Spec:
        """The model's description."""
        return self._setup.executor.spec

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the model's config, as `Model.config` gives it."""
        return copy.deepcopy(self._setup.executor.weights.origin.settings)

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer."""
        return self._setup.executor.weights.origin.tokenizer

    @property
    def arithmetic(self) -> Arithmetic:
        """The roundings in force."""
        return self._setup.arithmetic

    @property
    def position(self) -> int:
        """How many tokens have been read."""
        return int(self._reader.positions.max())

    @property
    @_in_turn
    @in_x64
    def state(self) -> State:
        """A copy of the state, as `forward` takes it: a batch of one. Its memories are the transposes of `memory`."""
        own = self._own_state()
        state = init_state(self.spec, 1, own.capacity if own else None, context=self._setup.context)
        if own is None:
            return state
        state = state.replace(position=jnp.copy(own.position), blocks=jax.tree.map(jnp.copy, tuple(own.blocks)))
        state = state.replace(rope_lags=jax.tree.map(jnp.copy, own.rope_lags))
        if self.spec.short_context is None or self._setup.context is not None:
            return state
        return state.replace(context=None, first_call=jnp.full(1, self._context or 0, jnp.int32))

    @_in_turn
    def reset(self) -> None:
        """Forgets the tokens and their calls. Flips and hooks stay."""
        self._start: State | None = None  # that the run began with
        self._reads: list[Read] = []  # each call since then
        self._context = self._setup.context
        self._passed_flips: frozenset[Call] = frozenset()  # those in force when the run passed them
        self._reader = Reader(self._setup.executor)  # which keeps the position and the state
        self._replay: tuple[Reader, int] | None = None  # and how many reads it has had
        self._calls = np.zeros(0, ROW)

    @_in_turn
    @in_x64
    def fork(self) -> "Reference":
        """Gives a Reference at the same position, which goes on by itself.

        It shares the weights and copies the state. `copy.copy` and `copy.deepcopy` do the same.
        """
        fork = self._variant()
        fork._start, fork._reads, fork._reader = self._start, list(self._reads), self._restored_reader().fork()
        fork._context, fork._passed_flips = self._context, self._passed_flips
        return fork

    def __copy__(self) -> "Reference":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Reference":
        return self.fork()

    def step(self, tokens: Any, *, images: Images | None = None) -> np.ndarray:
        """Reads tokens, and gives the logits after the last of them.

        Args:
            tokens: One id, or several: [time].
            images: The processor's outputs for the images among these tokens, as in `jaxref.forward`.

        Returns:
            The logits, [vocab].
        """
        return self._read(tokens, self._setup.watch, images, every=False)[0][-1]

    def step_every(self, tokens: Any, *, images: Images | None = None) -> np.ndarray:
        """Reads tokens, and gives the logits after each of them.

        Args:
            tokens: One id, or several: [time].
            images: The processor's outputs for the images among these tokens, as in `jaxref.forward`.

        Returns:
            The logits, [time, vocab]. Row i predicts the token after `tokens[i]`.
        """
        return self._read(tokens, self._setup.watch, images, every=True)[0]

    def capture(self, tokens: Any, pattern: Capture, *, images: Images | None = None) -> Captures:
        """Reads tokens as `step` does, and gives values from inside the model.

        Args:
            tokens: One id, or several: [time].
            pattern: A name from `jaxref.sites`, a shell-style pattern, or a list of them.
            images: The processor's outputs for the images among these tokens, as in `jaxref.forward`.

        Returns:
            The values by name, each as a batch of one. Attention's columns end at the tokens that have been read.

        Examples:
            >>> ref.capture([504, 3575, 282], "*.mixer.pattern")["3.mixer.pattern"].shape
            (1, 9, 3, 3)
        """
        return self._read(tokens, self._setup.watching(None, pattern), images, every=False)[1]

    def cached(self, layer: int) -> tuple[np.ndarray, np.ndarray]:
        """Gives a copy of a layer's cache.

        Args:
            layer: The layer's number, from 0.

        Returns:
            The keys and the values, each [positions, key heads * dim]. What the layer lacks is an empty array: latent
            attention has keys only.
        """

        def rows(stored: np.ndarray | None) -> np.ndarray:
            if stored is None:
                return np.zeros((0, 0))
            return (
                stored[:, : self.position].swapaxes(0, 1).reshape(self.position, len(stored) * stored.shape[2]).copy()
            )

        with self._lock:
            return rows(self._state_array(layer, "keys")), rows(self._state_array(layer, "values"))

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
        return self._variant(arithmetic=replace(self._setup.arithmetic, activations=mode))

    def with_kv_storage(self, mode: KVStorage | str) -> "Reference":
        """Gives a Reference that rounds keys and values as it stores them.

        Args:
            mode: A mode such as "f16", "fp8" or "q8_0,q4_0+rotated".
        """
        return self._variant(arithmetic=replace(self._setup.arithmetic, kv=mode))

    def with_state_storage(self, mode: StateStorage | str) -> "Reference":
        """Gives a Reference that rounds recurrent memories after each token.

        Args:
            mode: "exact" or "bf16".
        """
        return self._variant(arithmetic=replace(self._setup.arithmetic, state=mode))

    def with_cache_budget(self, budget: int | str) -> "Reference":
        """Gives a Reference that keeps only so much tensor data in memory, and streams the rest from disk.

        Args:
            budget: A number of bytes, or a size such as "2GiB". States and activations come on top.
        """
        return self._variant(executor=Executor(self._setup.executor.weights, budget=parse_bytes(budget)))

    def with_context(self, length: int) -> "Reference":
        """Gives a Reference that refuses to read more than so many tokens. Otherwise the caches grow as needed.

        LongRope has two sets of factors, and a run uses one throughout: the long set if its context exceeds the model's
        original one. With no declared context, the length of the first call chooses, and a run that began with the
        short set cannot outgrow it.

        Args:
            length: The context: how many tokens the run may read in all.
        """
        return self._variant(context=positive("the context", length))

    def with_hooks(self, hooks: Hooks) -> "Reference":
        """Gives a Reference that changes values inside the model in every call.

        Args:
            hooks: Functions by the names or patterns of sites, as in `jaxref.forward`. They apply after any hooks that
                this Reference has.
        """
        return self._variant(watch=self._setup.watching(hooks))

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
        declared = self._setup.context if self.spec.short_context is None else state.context
        variant = self._variant(context=declared)
        variant._start = jax.tree.map(jnp.array, state)
        variant._reader.positions = np.array(state.position)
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
        check_flip(self._setup.executor.weights, self._setup.arithmetic, call)
        if self._setup.context is not None and call.position >= self._setup.context:
            raise InputError(f"cannot flip {call}: the declared context is {self._setup.context} tokens")
        self._setup = self._setup._replace(flips=self._setup.flips | {call})

    def flip_routing(self, call: RoutingCall) -> None:
        """Keeps the first expert passed over in place of the last one kept, whenever the run next gets there.

        Args:
            call: The layer and the position, as from `closest_routing`.
        """
        if not isinstance(call, RoutingCall):
            raise InputError(f"flip_routing takes a RoutingCall, not {call!r}")
        self.flip(call)

    def _variant(self, **changes: Any) -> "Reference":
        return object.__new__(type(self))._begin(self._setup._replace(**changes))

    def _options(
        self, context: int, flips: frozenset[Call], watch: Watch, end: int, *, record: bool = False
    ) -> Options:
        """For a call that ends at the position `end`."""
        watch = watch.through(self.spec, functools.partial(_with_keys_up_to, end))
        return Options(context, arithmetic=self._setup.arithmetic, flips=_on_device(flips), record=record, watch=watch)

    def _read(self, tokens: Any, watch: Watch, images: Images | None, *, every: bool) -> tuple[np.ndarray, Captures]:
        tokens, passes = as_sequence(tokens, self.spec.vocab, placeholder_of(self.spec, images)), list[Pass]()
        require_agreement(self.spec, images, tokens, np.True_)
        with self._lock, jax.enable_x64(True), self._undone_on_failure():
            start, end, context = self.position, self.position + len(tokens), self._context or len(tokens)
            require_room(self.spec, self._setup.context, context, end, "with_context({})")
            options, reader = self._options(context, self._setup.flips, watch, end), self._restored_reader()
            seen = see(reader.executor, Span.of([tokens], len(tokens)), images, options) if images else None
            if every or watch.reaches_head:
                logits = np.empty((len(tokens), self.spec.vocab))
                for offset, finished in reader.read([tokens], options, seen=seen):
                    reader.executor.write_logits(finished, logits[offset : offset + finished.stream.shape[1]])
                    passes = [finished]
            else:
                logits = reader.next_logits([tokens], options, passes.append if watch else None, seen)
            captured = watch.trimmed(self.spec, passes[0].captured, len(tokens), end) if watch else {}
            captures = Captures(
                captured | {name: np.array(each) for name, each in (seen.captured if seen else {}).items()}
            )
            self._context = context
            self._passed_flips |= {call for call in self._setup.flips if start <= call.position < end}
            self._reads.append((tokens, seen and replace(seen, captured={})))
        return logits, captures

    @contextlib.contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        before = self._reader.positions, self._context, self._passed_flips, len(self._reads)
        try:
            yield
        except BaseException:
            if self.position != before[0].max():
                self._reader.state = None
            self._reader.positions, self._context, self._passed_flips, reads = before
            del self._reads[reads:]
            raise

    def _new_reader(self) -> Reader:
        reader = Reader(self._setup.executor)
        if self._start is not None:
            reader.start_from(self._start)
        return reader

    def _replayed(self, reader: Reader, reads: list[Read], *, record: bool = False) -> Iterator[Pass]:
        """Hooks and images must have the same calls again. Otherwise they are one."""
        apart = self._setup.watch or not reads or any(seen for _, seen in reads)
        for tokens, seen in reads if apart else [(np.concatenate([tokens for tokens, _ in reads]), None)]:
            end = int(reader.positions.max()) + len(tokens)
            options = self._options(self._context or 0, self._passed_flips, self._setup.watch, end, record=record)
            for _, finished in reader.read([tokens], options, REPLAY_CHUNK if record else None, seen=seen):
                yield finished

    def _restored_reader(self) -> Reader:
        """If an interrupt has cost the reader its state, the tokens bring that back."""
        if not self._reader.intact or (self._reader.state is None and (self._reads or self._start)):
            reader = self._new_reader()
            for _ in self._replayed(reader, self._reads):
                pass
            self._reader = reader
        return self._reader

    def _own_state(self) -> State | None:
        return self._restored_reader().state if self._reads or self._start else None

    @_in_turn
    @in_x64
    def _state_array(self, layer: int, name: str) -> np.ndarray | None:
        """A field of the mixer's state, without the batch's axis."""
        if isinstance(layer, bool) or not isinstance(layer, int | np.integer) or not 0 <= layer < self.spec.layers:
            raise InputError(f"there is no layer {layer!r}: the model has layers 0 to {self.spec.layers - 1}")
        block, state = self.spec.blocks[layer], self._own_state()
        own = state.blocks[layer] if state else block.init_state(self.spec.width, 1, 0, np.dtype(np.float64))
        fields = (getattr(part, name, None) for part in (own.cache, own.delta, *own.others.values()))
        return next((np.asarray(each)[0] for each in fields if isinstance(each, Array | np.ndarray)), None)

    @_in_turn
    @in_x64
    def _all_calls(self) -> np.ndarray:
        """Stepping records nothing. The tokens that have no margins yet are run again, here."""
        if not self._reads:
            return self._calls
        (reader, done), self._replay = self._replay or (self._new_reader(), 0), None
        tables = [
            tabulate((record.values() for record in each.records), int(each.span.start[0]), int(each.span.lengths[0]))
            for each in self._replayed(reader, self._reads[done:], record=True)
        ]
        calls = np.concatenate([self._calls[: None if done else 0], *tables])
        self._calls, self._replay = calls, (reader, len(self._reads))
        return self._calls


AnyModel = ModelName | Model | Reference


def _with_keys_up_to(end: int, site: Site, patch: Patch, value: Array) -> Array:
    """A hook sees the keys that have been read, as a capture does, and not the cache's empty rows."""
    shape = site.shape(1, value.shape[site.time_axis], end)
    read = tuple(map(slice, shape))
    return patch(value) if shape == value.shape else value.at[read].set(patch(value[read]))


@functools.lru_cache(maxsize=8)
def _on_device(flips: frozenset[Call]) -> Array:
    return jax.device_put(table_of(flips))


def load(
    model: AnyModel,
    *,
    overrides: Mapping[str, Any] | None = None,
    ignore_keys: Iterable[str] = (),
    skill: ModelName | None = None,
    adapter: ModelName | None = None,
    drafter: bool | ModelName = False,
    mmproj: ModelName | None = None,
) -> Model:
    """Reads a whole checkpoint into memory. For one that does not fit, use `Reference.load`.

    Args:
        model: A folder, a file or a hub id. A `Model` is given back, and a plain `Reference` gives its weights.
        overrides: Other values for keys of the config, as in `jaxref.open`.
        ignore_keys: Keys of the config to leave out.
        skill: The `skill` folder that a bake wrote, to lay over the model.
        adapter: A PEFT LoRA, as a folder or a hub id.
        drafter: For `jaxref.draft`. True also reads the checkpoint's own multi-token-prediction layers. A folder, a
            GGUF or a hub id names an EAGLE-3 drafter or a Gemma 4 assistant.
        mmproj: The GGUF that holds a GGUF model's vision tower, as in `jaxref.open`.

    Returns:
        The model, as `forward`, `loss`, `grads` and `check` take it.

    Examples:
        >>> model = jaxref.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> model.spec.layers
        30
    """
    added: dict[str, Any] = {"skill": skill, "adapter": adapter, "drafter": drafter, "mmproj": mmproj}
    setup = resolve(model, "load", (), overrides=overrides, ignore_keys=ignore_keys, **added)
    return setup.executor.in_memory()


def load_tokenizer(model: AnyModel) -> Tokenizer:
    """Loads a model's tokenizer. It fetches no weight.

    Args:
        model: A folder, a `tokenizer.json` or `tekken.json`, a GGUF file or a hub id; or a `Model` or a `Reference`.
    """
    return model.tokenizer if isinstance(model, Model | Reference) else tokenizer.load_tokenizer(model)
