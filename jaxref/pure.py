"""The pure functions over a whole model. They are safe under jit, vmap, grad and pmap."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.core import Tracer
from jaxtyping import Float, Int

from jaxref.errors import CapacityError, InputError
from jaxref.hooks.calls import Call, FlipTable, table_of
from jaxref.hooks.modes import EXACT, Arithmetic
from jaxref.hooks.near_calls import Margins
from jaxref.kernels.tiles import bucket
from jaxref.model import Model
from jaxref.precision import compute_dtype
from jaxref.running.advancing import advanced
from jaxref.running.backward import Batch
from jaxref.running.executor import Executor
from jaxref.running.flips import check_flip
from jaxref.running.options import Options
from jaxref.running.residence import Residence
from jaxref.span import Span, pad_time
from jaxref.spec import Spec
from jaxref.state import State, check_state, require_room
from jaxref.tokens import check_range, whole_numbers


class Output(struct.PyTreeNode):
    """At padding, logits and residuals are 0. `margins` has an entry for each block, and one for the head."""

    logits: Float[Array, "batch time vocab"]
    state: State
    residuals: Float[Array, "layers batch time width"] | None = None
    margins: tuple[tuple[Margins, ...], ...] | None = None


def forward(
    model: Model,
    state: State,
    tokens: Int[Array, "batch time"] | Any,
    lengths: Int[Array, " batch"] | Any = None,
    *,
    residuals: bool = False,
    arithmetic: Arithmetic = EXACT,
    flips: FlipTable | None = None,
    routes: Mapping[int, Int[Array, "batch time chosen"]] | None = None,
    margins: bool = False,
) -> Output:
    """Reads `tokens` after those in `state`, and gives the logits at each, with the next state.

    Row i is its first `lengths[i]` tokens, then padding. `residuals` asks for the stream after each block. `arithmetic`
    rounds as an engine does, `flips` comes from `flip_table`, `routes` forces the experts of some layers, and `margins`
    asks how close each decision was.

    A token out of range or a full cache raises. Under jit, where nothing can, that row's logits are NaN.

    >>> with jax.enable_x64(True):
    ...     out = jaxref.forward(model, jaxref.init_state(model.spec, batch=2), [[5, 6, 7], [8, 9, 0]], lengths=[3, 2])
    """
    dtype = compute_dtype(state.dtype)
    check_state(model.spec, state)
    span = checked_span(model.spec, tokens, lengths, state.position)
    time = span.tokens.shape[1]
    state, span, room = _with_context(model.spec, state, span)
    if flips is not None and (np.ndim(flips) != 2 or np.shape(flips)[1] != 5):
        raise InputError("flips must be a table made by jaxref.flip_table")

    # Under the caller's jit each length is a program of its own, so padding would buy nothing.
    padded = time if isinstance(span.tokens, Tracer) else bucket(time)
    span = span.replace(tokens=pad_time(span.tokens, padded, 0))
    routes = {
        layer: pad_time(forced, padded, -1) for layer, forced in _checked_routes(model.spec, routes, tokens).items()
    }
    options = Options(state.capacity, dtype, arithmetic, flips, routes, record=margins, residuals=residuals)
    executor = Executor(Residence.of(model))
    finished = executor.run(span, state, options)
    logits, *streams = _trimmed(
        [executor.logits(finished.stream, span, options), *finished.residuals], span, room, time
    )
    records = tuple(tuple(record.values()) for record in finished.records)
    return Output(
        logits,
        advanced(finished),
        jnp.stack(streams) if residuals else None,
        jax.tree.map(lambda array: array[:, :time], records) if margins else None,
    )


def loss(
    model: Model,
    tokens: Int[Array, "*batch time"] | Any,
    mask: Float[Array, "*batch time"] | Any = None,
    lengths: Int[Array, " batch"] | Any = None,
    *,
    dtype: Any = np.float64,
) -> Float[Array, ""]:
    """The mean next-token loss in nats: -Σ mask[t] log p(tokens[t] | tokens[:t]) / Σ mask[t], over t from 1.

    >>> trained = model.parameters("*.mlp.*")
    >>> gradient = jax.grad(lambda trained: jaxref.loss(model.with_parameters(trained), tokens))(trained)
    """
    span, targets, shares = loss_inputs(model.spec, tokens, mask, lengths, compute_dtype(dtype))
    executor, options = Executor(Residence.of(model)), Options(span.tokens.shape[1], shares.dtype)
    return (executor.likelihood(executor.run(span, None, options), targets, options).loss * shares).sum()


def flip_table(model: Model, calls: Iterable[Call] = (), arithmetic: Arithmetic = EXACT) -> np.ndarray:
    """Flips as an array for `forward`, where they hold for every row. Each must name a decision of `arithmetic`."""
    calls = list(calls)
    for call in calls:
        check_flip(model.spec, lambda layer, role: model.weights_of(layer)[role], arithmetic, call)
    return table_of(calls)


def checked_span(spec: Spec, tokens: Any, lengths: Any, start: Array | None = None) -> Span:
    """Checks what the host can see, and puts token 0 in the place of padding. Each row's context is its length."""
    tokens = tokens if isinstance(tokens, Tracer) else whole_numbers("tokens", tokens)
    if (
        tokens.ndim != 2
        or not tokens.size
        or tokens.dtype.kind not in "iu"
        or (start is not None and len(tokens) != len(start))
    ):
        batch = "batch" if start is None else len(start)
        raise InputError(f"tokens must be whole numbers of shape ({batch}, time), not {tokens.dtype} {tokens.shape}")
    batch, time = tokens.shape
    if lengths is None:
        lengths = np.full(batch, time)
    elif not isinstance(lengths, Tracer):
        lengths = whole_numbers("lengths", lengths)
        if not 0 <= lengths.min() <= lengths.max() <= time:
            raise InputError(f"lengths must lie between 0 and the {time} tokens of a row, not {lengths.tolist()}")
    if lengths.shape != (batch,) or lengths.dtype.kind not in "iu":
        raise InputError(f"lengths must be whole numbers of shape {(batch,)}, not {lengths.dtype} {lengths.shape}")

    if isinstance(tokens, Tracer) or isinstance(lengths, Tracer):
        # Checked before narrowing to int32, which could wrap a bad id into range. Token -1 reads as NaN.
        wide = jnp.asarray(tokens).astype(int)
        ids = jnp.where((wide >= 0) & (wide < spec.vocab), wide, -1)
        sound = (lengths >= 0) & (lengths <= time)
        lengths = jnp.where(sound, lengths, time).astype(jnp.int32)
        tokens = jnp.where(jnp.arange(time, dtype=jnp.int32) < lengths[:, None], jnp.where(sound[:, None], ids, -1), 0)
    else:
        tokens = np.where(np.arange(time) < lengths[:, None], tokens, 0)
        check_range(tokens, spec.vocab)
    start = jnp.zeros(batch, jnp.int32) if start is None else start
    return Span(tokens.astype(np.int32), start, *[lengths.astype(np.int32)] * 2)


def loss_inputs(spec: Spec, tokens: Any, mask: Any, lengths: Any, dtype: np.dtype) -> Batch:
    tokens = tokens if isinstance(tokens, Tracer) else whole_numbers("tokens", tokens)
    if tokens.ndim == 0 or tokens.shape[-1] < 2:
        raise InputError(
            f"a next-token loss needs at least 2 tokens, not {tokens.size and np.atleast_1d(tokens).shape[-1]}"
        )
    span = checked_span(spec, tokens[None] if tokens.ndim == 1 else tokens, lengths)
    if mask is not None and np.shape(mask) != tokens.shape:
        raise InputError(f"the mask has the shape {np.shape(mask)}, and the tokens {tokens.shape}")
    counted = span.valid.astype(dtype)
    if mask is not None:
        counted *= jnp.asarray(mask, dtype).reshape(counted.shape)
    counted = counted[:, 1:]
    if not isinstance(counted, Tracer) and not (counted.min() >= 0 and 0 < counted.sum() < np.inf):
        raise InputError("the mask must be finite, not negative, and count some token after the first")
    time = span.tokens.shape[1]
    padded = time if isinstance(span.tokens, Tracer) else bucket(time)
    targets, shares = pad_time(span.tokens[:, 1:], padded, 0), pad_time(counted / counted.sum(), padded, 0)
    return Batch(span.replace(tokens=pad_time(span.tokens, padded, 0)), targets, shares)


def _with_context(spec: Spec, state: State, span: Span) -> tuple[State, Span, Any]:
    """Settles each row's context, and how many tokens the row may hold. Where the host can tell, more is refused."""
    room: Any = min(state.capacity, state.context or state.capacity)
    if state.first_call is None:
        span = span.replace(context=np.full(len(span.tokens), state.context, np.int32))
    else:
        span = span.replace(context=jnp.where(span.start == 0, span.lengths, state.first_call))
        short = min(spec.short_context or room, room)
        state, room = state.replace(first_call=span.context), jnp.where(span.context > short, room, short)
    if not any(isinstance(part, Tracer) for part in (span.start, span.lengths, span.context)):
        ends = np.asarray(span.start) + np.asarray(span.lengths)
        if ends.max() > state.capacity:
            raise CapacityError(
                f"the cache is full: row {ends.argmax()} would hold {ends.max()} tokens, "
                f"and its capacity is {state.capacity}"
            )
        for first_call, end in zip(span.context.tolist(), ends.tolist(), strict=True):
            require_room(spec, state.context, first_call, end, "init_state(context={})")
    return state, span, room


def _checked_routes(spec: Spec, routes: Mapping[int, Any] | None, tokens: Any) -> dict[int, Any]:
    checked = {}
    for layer, forced in (routes or {}).items():
        if (router := spec.routers.get(layer)) is None:
            raise InputError(f"routes were given for layer {layer!r}, which has no experts")
        if np.shape(forced) != (expected := (*np.shape(tokens), router.axes[-1][1])):
            raise InputError(
                f"the routes of layer {layer} have the shape {np.shape(forced)}, but should have {expected}"
            )
        if not isinstance(forced, Tracer):
            forced = whole_numbers("routes", forced)
            ordered = np.sort(forced[(forced != -1).any(axis=-1)], axis=-1)
            if (ordered < 0).any() or (ordered >= router.setting).any() or (np.diff(ordered) == 0).any():
                raise InputError(
                    f"each route of layer {layer} must be different experts below {router.setting}, or all -1"
                )
        checked[layer] = forced.astype(np.int32)
    return checked


@jax.jit(static_argnames="time")
def _trimmed(arrays: list[Array], span: Span, room: Any, time: int) -> list[Array]:
    fits = (span.start + span.lengths <= room)[:, None, None]
    return [jnp.where(span.valid[..., None], jnp.where(fits, array, jnp.nan), 0)[:, :time] for array in arrays]
