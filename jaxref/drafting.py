"""The pure functions over a model with its drafter. Like `forward`, they are safe under jit, vmap and grad."""

import os
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int

from jaxref import pure, state as states
from jaxref.boundary.meshes import on_callers_mesh
from jaxref.boundary.tokens import positive
from jaxref.drafter import drafters_of, steps_of
from jaxref.errors import InputError
from jaxref.kernels.span import Span, pad_time
from jaxref.kernels.tiles import bucket
from jaxref.reference import AnyModel, Reference, resolve
from jaxref.running.captures import Captures
from jaxref.running.drafting import DraftExecutor, from_target, steps
from jaxref.running.options import Options
from jaxref.running.rows import CallerRows
from jaxref.running.watching import Capture, Hooks, Watch, all_sites
from jaxref.state import State

TAKEN = "roundings", "context", "hooks", "budget"  # from a Reference


class DraftState(struct.PyTreeNode):
    """What a model and its drafter remember between calls of `draft_step`. It is a pytree.

    Attributes:
        target: The model's own state.
        drafters: A `State` for each draft layer in use. Its row i was made from the target's token i and the next.
        depth: How many steps each call drafts. It is static.
    """

    target: State
    drafters: tuple[State, ...]
    depth: int = struct.field(pytree_node=False)


class DraftOutput(struct.PyTreeNode):
    """What `draft_step` gives. It is a pytree. At padding, the logits and the captures are 0.

    Attributes:
        logits: [batch, time - depth, vocab], as from `draft`.
        state: The state after all but the last `depth` tokens of each row.
        captured: The captured values by their sites' names, each from the last step that made it.
    """

    logits: Float[Array, "batch rows vocab"]
    state: DraftState
    captured: Captures


@on_callers_mesh("tokens")
def draft(
    model: AnyModel,
    tokens: Int[Array, "batch time"] | Any,
    lengths: Int[Array, " batch"] | Any = None,
    *,
    depth: int = 1,
    dtype: Any = np.float64,
    hooks: Hooks | None = None,
) -> Float[Array, "batch time-depth vocab"]:
    """The drafter's logits. Row i predicts token i + 2, from the model's state at token i and from token i + 1.

    With a greater `depth`, row i predicts token i + depth + 1. It is what an engine computes if the model has read
    token i, and the drafter's guesses since then were the given tokens.

    Args:
        model: From `jaxref.load`, with `drafter=`. Or such a `Reference`, or the name of a model with draft layers.
        tokens: Ids, [batch, time].
        lengths: [batch]: how many of each row's tokens come before its padding.
        depth: How many steps to draft.
        dtype: float64, which needs x64 mode, or float32.
        hooks: As in `forward`, on the drafter's sites. They act in every step.

    Returns:
        The last step's logits, [batch, time - depth, vocab]. A token that EAGLE-3's vocabulary lacks has -inf.
    """
    model, (batch, time) = _with_drafter(model), (*np.shape(tokens), 1, 1)[:2]
    context = resolve(model, "draft", TAKEN).context or max(time, 1)
    state = init_draft_state(model, batch or 1, bucket(time), depth=depth, dtype=dtype, context=context)
    return draft_step(model, state, tokens, lengths, hooks=hooks).logits


def init_draft_state(
    model: AnyModel,
    batch: int = 1,
    capacity: int | None = None,
    *,
    depth: int = 1,
    dtype: Any = np.float64,
    context: int | None = None,
) -> DraftState:
    """Makes an empty state for `draft_step`.

    Args:
        model: As in `draft`.
        batch: The number of rows.
        capacity: How many tokens a row can hold, as in `init_state`.
        depth: How many steps each call will draft.
        dtype: float64, which needs x64 mode, or float32.
        context: The declared length of the run, as in `init_state`.

    Returns:
        A state with every row at position 0.
    """
    spec = resolve(model := _with_drafter(model), "init_draft_state", TAKEN).executor.spec
    used = dict.fromkeys(steps_of(spec, depth := positive("depth", depth)))
    target = pure.init_state(model, batch, capacity, dtype=dtype, context=context)
    own = (states.init_state(each.alone(spec), batch, target.capacity, dtype=dtype) for each in used)
    return DraftState(target, tuple(own), depth)


@on_callers_mesh("tokens")
def draft_step(
    model: AnyModel,
    state: DraftState,
    tokens: Int[Array, "batch time"] | Any,
    lengths: Int[Array, " batch"] | Any = None,
    *,
    capture: Capture | None = None,
    hooks: Hooks | None = None,
) -> DraftOutput:
    """As `draft`, after the tokens in a state, and with values from inside the drafter.

    The model itself does not read the last `depth` tokens of a row, so the next call begins with those again.

    Args:
        model: As in `draft`.
        state: From `init_draft_state`, or from the last call.
        tokens: Ids, [batch, time].
        lengths: [batch]: how many of each row's tokens come before its padding.
        capture: The drafter's sites whose values to give, such as "drafter.0.mixer.key", or patterns.
        hooks: As in `draft`.

    Returns:
        The logits, the next state, and the captures.
    """
    setup = resolve(model := _with_drafter(model), "draft_step", TAKEN)
    if not isinstance(state, DraftState):
        raise InputError(f"draft_step needs a state from init_draft_state; got a {type(state).__name__}")
    spec, depth, target = setup.executor.spec, state.depth, state.target
    drafters = steps_of(spec, depth)
    if len(used := dict.fromkeys(drafters)) != len(state.drafters):
        raise InputError("the state does not fit this model's drafter: make it with init_draft_state(model, ...)")
    for drafter, own in zip(used, state.drafters, strict=True):
        states.check_state(drafter.alone(spec), own)
    if target.sequence_start is not None:
        raise InputError("a drafter reads no packed rows, and this state has been through position_ids")
    watch = Watch.of(spec, hooks, capture, tuple(each.name for each in drafters_of(spec)[:depth]))

    given = CallerRows.of(spec, tokens, lengths, None, target, exact=True).span
    if (time := given.tokens.shape[1] - depth) < 1:
        raise InputError(f"a draft of depth {depth} needs at least {depth + 1} tokens, not {time + depth}")
    read, width = (given.lengths - depth).clip(0), time if watch.patches else bucket(time)
    out = pure.forward(model, target, given.tokens[:, :time], read, capture=drafters[0].sites_read, logits="last")
    context = np.full(len(read), target.context, np.int32) if target.context else out.state.first_call
    own_tokens, *following = (pad_time(given.tokens[:, step : step + time], width) for step in range(depth + 1))
    rows = CallerRows(Span(own_tokens, target.position, read, context), time, None)  # type: ignore[arg-type]

    whole = pure.guarded_executor(setup, target.dtype)
    executors = {each: DraftExecutor(whole, each) for each in used}
    shared = from_target(drafters[0], {name: pad_time(each, width) for name, each in out.captured.items()}, target)
    options = Options(target.capacity, target.dtype, setup.arithmetic, watch=watch.through(spec, rows.view))
    made = list(steps([executors[each] for each in drafters], rows.span, following, shared, state.drafters, options))

    def shown(array: Array, axis: int = 1) -> Array:
        valid = rows.span.valid.reshape([size if each in (0, axis) else 1 for each, size in enumerate(array.shape)])
        return rows.unpacked(jnp.where(valid, array, 0), axis)

    logits, found = made[-1].executor.proposals(made[-1].finished), dict[str, Array]()
    for executor, finished, _ in made:
        if finished is not made[-1].finished and any(name not in finished.captured for name in watch.captures):
            executor.proposals(finished)  # for the sites of its head
        found |= {f"{executor.drafter.name}.{name}": each for name, each in finished.captured.items()}
    captured = Captures((name, shown(found[name], all_sites(spec)[name][1].time_axis)) for name in watch.captures)
    after = DraftState(out.state, tuple(each.state for each in made if each.state), depth)
    return DraftOutput(shown(logits), after, captured)


def _with_drafter(model: AnyModel) -> AnyModel:
    return Reference.load(model, drafter=True) if isinstance(model, str | os.PathLike) else model
