"""The pure functions over a whole model. They are safe under jit, vmap, grad, pmap and shard_map, and on a mesh.

In float64 they raise if x64 mode is off. A float64 JAX array that is used outside that mode computes in float32 without
a word, so take results to NumPy before leaving it.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.core import Tracer
from jaxtyping import Float, Int

from jaxref import state as states
from jaxref.boundary.arrays import as_numpy
from jaxref.boundary.meshes import on_callers_mesh
from jaxref.boundary.tokens import whole_numbers
from jaxref.errors import CapacityError, InputError
from jaxref.hooks.calls import TABLE_COLUMNS, Call, FlipTable, table_of
from jaxref.hooks.modes import EXACT, Arithmetic
from jaxref.hooks.near_calls import Margins
from jaxref.kernels.precision import compute_dtype
from jaxref.kernels.span import Span
from jaxref.model import Model, refusing_rounded_gradients
from jaxref.reference import AnyModel, Setup, resolve
from jaxref.running.advancing import advanced
from jaxref.running.backward import Batch
from jaxref.running.captures import Captures, SiteInfo
from jaxref.running.executor import Executor
from jaxref.running.flips import check_flip
from jaxref.running.images import see
from jaxref.running.options import Options
from jaxref.running.placeholders import Images
from jaxref.running.rows import CallerRows, for_loss, in_context, with_shares
from jaxref.running.sharding import require_whole
from jaxref.running.watching import Capture, Hooks, all_sites, named_sites
from jaxref.spec import Spec
from jaxref.state import State, after_images, check_state, require_room

SCORING = "roundings", "context", "hooks", "budget"  # what a loss takes from a Reference


class Output(struct.PyTreeNode):
    """What `forward` gives. It is a pytree. At padding, the logits, the residuals and the captures are 0.

    Attributes:
        logits: [batch, time, vocab]. Position t predicts the token after it. With `logits="last"`, time is 1.
        state: The state after these tokens, for the next call.
        residuals: If asked for, the stream after each block: [layers, batch, time, width].
        margins: If asked for, an entry for each block and one for the head. Each lists, in order, every rounded site's
            `site`, `words`, `margin` and `step`, and every router's `margin`, `score` and `routes`.
        captured: The captured values by their sites' names, as they were after any hook and any declared rounding.
    """

    logits: Float[Array, "batch time vocab"]
    state: State
    residuals: Float[Array, "layers batch time width"] | None = None
    margins: tuple[tuple[Margins, ...], ...] | None = None
    captured: Captures = struct.field(default_factory=Captures)


@on_callers_mesh("tokens", Output(0, 0, residuals=1, margins=0, captured=0))  # type: ignore[arg-type]
def forward(
    model: AnyModel,
    state: State,
    tokens: Int[Array, "batch time"] | Any,
    lengths: Int[Array, " batch"] | Any = None,
    *,
    residuals: bool = False,
    arithmetic: Arithmetic = EXACT,
    flips: FlipTable | None = None,
    routes: Mapping[int, Int[Array, "batch time chosen"]] | None = None,
    margins: bool = False,
    attention_mask: Any = None,
    capture: Capture | None = None,
    hooks: Hooks | None = None,
    position_ids: Int[Array, "batch time"] | Any = None,
    logits: Literal["all", "last"] = "all",
    images: Images | None = None,
) -> Output:
    """Reads a batch of tokens after those in a state, and gives the logits at each, with the next state.

    It computes in the state's dtype, and in float64 it raises unless x64 mode is on. Padding enters no state and takes
    no position, and its logits are 0.

    Called directly, it compiles one block for all equal layers, and pads the length to a few sizes. Under your own
    `jit` the whole model is one program, which compiles for longer. Donate the state, and its cache is written in
    place.

    Args:
        model: From `jaxref.load`. Or a name, or a `Reference`, which brings its roundings, hooks, flips and budget.
        state: From `init_state`, or from the last call.
        tokens: Ids, [batch, time].
        lengths: [batch]. Row i is its first `lengths[i]` tokens, then padding, which may be any ids.
        residuals: Also give the stream after each block.
        arithmetic: The roundings to make, as an engine does. It is static under `jit`.
        flips: Decisions to take the other way, from `flip_table`.
        routes: Experts to use in place of the router's choice: [batch, time, chosen], by the layer's number. A token
            whose route is all -1 is left to the router.
        margins: Also give how close each rounding and each router's choice was.
        attention_mask: In place of `lengths`, as for padding on the left: [batch, time], with 1 at a row's tokens. It
            covers only this call's tokens. Hooks and captures keep your columns, for the keys as for the queries.
        capture: The sites whose values to give: a name from `jaxref.sites`, a shell-style pattern, or a list of them.
        hooks: Functions by the names or patterns of sites. Each takes the site's value, and returns the one to go on
            with, in the same shape. One with a second parameter, `at`, can read `at.name`, `at.layer`, the mask of
            tokens as `at.mask`, and an earlier site's value as `at["ffn.in"]` or `at["3.out"]`.
        position_ids: Packs several sequences in a row: [batch, time], or [time] for every row. A 0 starts a sequence,
            which reads nothing before it, and each other token's is one higher than the last. An empty row may start
            above 0. The next call goes on with each row's last sequence, unless it starts another.
        logits: "last" gives only the logits at each row's last token, [batch, 1, vocab], and saves the rest's cost.
        images: The processor's outputs by their names, such as `pixel_values` and `image_grid_thw`. The images take
            the places of the placeholder tokens in turn, row after row. Each lies whole in one call. Under `jit`, only
            the pixels may be traced, and a model that is an argument must come from `Model.with_vision`.

    Returns:
        The logits, [batch, time, vocab], the next state, and whatever else was asked for.

    Raises:
        InputError: A token or a position is wrong. Under `jit`, where nothing can raise, that row's logits are NaN.
        CapacityError: The cache is full. Under `jit`, that row's logits are NaN too.

    Examples:
        >>> with jax.enable_x64(True):
        ...     state = jaxref.init_state(model.spec, batch=2)
        ...     out = jaxref.forward(model, state, [[5, 6, 7], [8, 9, 0]], lengths=[3, 2])
    """
    setup, dtype = resolve(model, "forward"), compute_dtype(state.dtype)
    executor, spec, watch = guarded_executor(setup, dtype), setup.executor.spec, setup.watching(hooks, capture)
    check_state(spec, state)
    if not isinstance(logits, str) or logits not in ("all", "last"):
        raise InputError(f'logits must be "all" or "last", not {logits!r}')
    if setup.context not in (None, state.context):
        raise InputError(f"the Reference's context is {setup.context}, and the state's {state.context}")
    if setup.flips and flips is not None:
        raise InputError("the Reference has flips of its own, so forward takes no others")
    flips, arithmetic = table_of(setup.flips) if setup.flips else flips, setup.rounding(arithmetic)
    rows = CallerRows.of(
        spec,
        tokens,
        lengths,
        attention_mask,
        state,
        position_ids=position_ids,
        images=images,
        exact=bool(watch.patches),
    )
    state, span, room = _with_context(spec, state, rows.span)
    sites = named_sites(spec) if watch else {}
    if flips is not None and (np.ndim(flips) != 2 or np.shape(flips)[1] != TABLE_COLUMNS):
        raise InputError("flips must be a table made by jaxref.flip_table")
    routes = {layer: rows.packed(forced, -1) for layer, forced in _checked_routes(spec, routes, tokens).items()}
    options = Options(
        state.capacity, dtype, arithmetic, flips, routes, margins, residuals, watch=watch.through(spec, rows.view)
    )
    seen = see(executor, span, images, options) if images else None
    finished = executor.run(after_images(state, seen.into(span) if seen else span), state, options)
    of_tower = seen.captured if seen else watch.without_images(spec)
    if any(sites[name][1].key_axis for name in (*watch.in_text.patches, *finished.captured)):
        room = _with_room_for_padding(rows, state.capacity, room)

    def shown(array: Array) -> Array:
        return rows.unpacked(_blanked(array, span, room, 1))

    def captured(name: str) -> Array:
        site = sites[name][1]
        return rows.shown(site, _blanked(finished.captured[name], span, room, site.time_axis, site.key_axis))

    return Output(
        shown(executor.all_logits(finished))
        if logits == "all"
        else _blanked(executor.last_logits(finished), span, room, 1),
        advanced(finished),
        jnp.stack(list(map(shown, finished.residuals))) if residuals else None,
        jax.tree.map(rows.unpacked, tuple(tuple(each.values()) for each in finished.records)) if margins else None,
        Captures(of_tower | {name: captured(name) for name in watch.in_text.captures}),
    )


@on_callers_mesh("tokens")
def loss(
    model: AnyModel,
    tokens: Int[Array, "*batch time"] | Any,
    mask: Float[Array, "*batch time"] | Any = None,
    lengths: Int[Array, " batch"] | Any = None,
    *,
    dtype: Any = np.float64,
    attention_mask: Any = None,
    hooks: Hooks | None = None,
    position_ids: Int[Array, "*batch time"] | Any = None,
    images: Images | None = None,
) -> Float[Array, ""]:
    """The mean next-token loss in nats. It never holds all the logits.

        loss = -Σ mask[t] log p(tokens[t] | tokens[:t]) / Σ mask[t], over t from 1

    Args:
        model: From `jaxref.load`. Or a name, or a `Reference`, which brings its roundings, hooks, context and budget.
        tokens: Ids, [time] or [batch, time].
        mask: The weight of each token as a target, in the shape of `tokens`. By default it is 1.
        lengths: [batch]: how many of each row's tokens come before its padding.
        dtype: float64, which needs x64 mode, or float32.
        attention_mask: In place of `lengths`: 1 at a row's tokens, and 0 at its padding.
        hooks: As in `forward`, but not on `logits`.
        position_ids: Packs several sequences in a row, as in `forward`. No sequence's first token is scored.
        images: As in `forward`. Their placeholders are targets like any token, unless the `mask` leaves them out.

    Returns:
        A scalar.

    Examples:
        >>> trained = model.parameters("*.mlp.*")
        >>> gradient = jax.grad(lambda trained: jaxref.loss(model.with_parameters(trained), tokens))(trained)
    """
    setup = resolve(model, "loss", SCORING)
    rows, batch = _batch(setup, tokens, mask, lengths, attention_mask, position_ids, images, dtype, hooks)
    batch = with_shares(batch)
    return (_losses(setup, rows, batch, hooks, images) * batch.shares).sum()


@on_callers_mesh("tokens")
def log_probs(
    model: AnyModel,
    tokens: Int[Array, "*batch time"] | Any,
    lengths: Int[Array, " batch"] | Any = None,
    *,
    dtype: Any = np.float64,
    attention_mask: Any = None,
    hooks: Hooks | None = None,
    position_ids: Int[Array, "*batch time"] | Any = None,
    images: Images | None = None,
) -> Float[Array, "*batch time-1"]:
    """The log-probability of each token, given those before it. It never holds all the logits.

    Args:
        model: From `jaxref.load`. Or a name, or a `Reference`, which brings its roundings, hooks, context and budget.
        tokens: Ids, [time] or [batch, time].
        lengths: [batch]: how many of each row's tokens come before its padding.
        dtype: float64, which needs x64 mode, or float32.
        attention_mask: In place of `lengths`: 1 at a row's tokens, and 0 at its padding.
        hooks: As in `forward`, but not on `logits`.
        position_ids: Packs several sequences in a row, as in `forward`. No sequence's first token is scored.
        images: As in `forward`.

    Returns:
        [time - 1] or [batch, time - 1]. Entry t is of `tokens[t + 1]`, and is 0 if that is padding or its sequence's
        first token.

    Examples:
        >>> jaxref.log_probs(model, [[5, 6, 7, 8]]).shape
        (1, 3)
    """
    setup = resolve(model, "log_probs", SCORING)
    rows, batch = _batch(setup, tokens, None, lengths, attention_mask, position_ids, images, dtype, hooks)
    scores = jnp.where(batch.targets < 0, jnp.nan, -_losses(setup, rows, batch, hooks, images))
    by_token = rows.unpacked(jnp.roll(jnp.where(batch.shares > 0, scores, 0), 1, axis=1))[:, 1:]
    return by_token[0] if np.ndim(tokens) == 1 else by_token


@on_callers_mesh("stream")
def unembed(
    model: AnyModel, stream: Float[Array, "*shape width"] | Any, *, dtype: Any = np.float64
) -> Float[Array, "*shape vocab"]:
    """The logit lens: what the model's own final norm, head, scale and softcap make of a residual stream.

    Args:
        model: From `jaxref.load`. Or a name, or a `Reference` without hooks or flips.
        stream: [..., width], such as a capture of "20.out". A model with several streams has them side by side.
        dtype: float64, which needs x64 mode, or float32.

    Returns:
        Logits, [..., vocab].

    Examples:
        >>> jaxref.unembed(model, out.captured["20.out"]).argmax(axis=-1)
    """
    setup = resolve(model, "unembed", ("roundings", "context", "budget"))
    dtype, width = compute_dtype(dtype), setup.executor.spec.width * setup.executor.spec.streams
    stream = jnp.asarray(stream if isinstance(stream, Array) else as_numpy("the stream", stream), dtype)
    if stream.shape[-1:] != (width,) or not stream.size:
        raise InputError(f"the stream must be [..., {width}] and not empty, but has the shape {stream.shape}")
    vectors = stream.reshape(1, -1, width)
    span = jax.device_put(Span.of([], vectors.shape[1]))  # nothing in the head depends on the tokens
    logits = guarded_executor(setup, dtype).logits(vectors, span, Options(0, dtype, setup.arithmetic))
    return logits.reshape(*stream.shape[:-1], -1)


def guarded_executor(setup: Setup, dtype: np.dtype) -> Executor:
    if not isinstance(model := setup.executor.weights, Model):
        return setup.executor
    require_whole(model)
    return Executor(refusing_rounded_gradients(model, dtype))


def _batch(
    setup: Setup,
    tokens: Any,
    mask: Any,
    lengths: Any,
    attention_mask: Any,
    position_ids: Any,
    images: Images | None,
    dtype: Any,
    hooks: Hooks | None,
) -> tuple[CallerRows, Batch]:
    exact, dtype = bool(hooks or setup.watch), compute_dtype(dtype)
    rows, batch = for_loss(
        setup.executor.spec,
        tokens,
        mask,
        lengths,
        attention_mask,
        dtype,
        position_ids=position_ids,
        images=images,
        exact=exact,
    )
    return rows, in_context(batch, setup.context, rows.time)


def _losses(setup: Setup, rows: CallerRows, batch: Batch, hooks: Hooks | None, images: Images | None) -> Array:
    executor, dtype = guarded_executor(setup, batch.shares.dtype), batch.shares.dtype
    options = Options(rows.time, dtype, setup.arithmetic, watch=setup.watching(hooks).through(executor.spec, rows.view))
    span = see(executor, batch.span, images, options).into(batch.span) if images else batch.span
    return executor.likelihood(executor.run(span, None, options), batch.targets).loss


def flip_table(model: AnyModel, calls: Iterable[Call] = (), arithmetic: Arithmetic = EXACT) -> np.ndarray:
    """Turns decisions to take the other way into an array for `forward`, where they hold for every row.

    Args:
        model: From `jaxref.load`. Or a name, or a `Reference`, which brings its roundings and flips.
        calls: `RoundingCall` and `RoutingCall` values. Each must name a decision that the model makes.
        arithmetic: The roundings that `forward` will be given.

    Returns:
        The table. Tables of up to 256 flips have one shape, so a new flip compiles nothing.
    """
    setup = resolve(model, "flip_table")
    calls, arithmetic = [*setup.flips, *calls], setup.rounding(arithmetic)
    for call in calls:
        check_flip(setup.executor.weights, arithmetic, call)
    return table_of(calls)


def init_state(
    spec: Spec | AnyModel,
    batch: int = 1,
    capacity: int | None = None,
    *,
    dtype: Any = np.float64,
    context: int | None = None,
) -> State:
    """Makes an empty state for `forward`.

    LongRope has two sets of factors, and a run uses one throughout: the long set if its context exceeds the model's
    original one. If neither `capacity` nor `context` is given, the length of each row's first call chooses, and a row
    that began with the short set cannot outgrow it.

    Args:
        spec: The model's description, such as `model.spec`, or the model. A `Reference` brings its context.
        batch: The number of rows.
        capacity: How many tokens a row can hold. By default it is `context`, or else 1,024.
        dtype: What `forward` will compute in: float64, which needs x64 mode, or float32.
        context: The declared length of the run. By default it is `capacity`, if that is given.

    Returns:
        A state with every row at position 0.
    """
    spec = spec.spec if isinstance(spec, Model) else spec  # whose weights may be split, and need not be gathered
    if not isinstance(spec, Spec):
        setup = resolve(spec, "init_state")
        if setup.context and context not in (None, setup.context):
            raise InputError(f"the Reference's context is {setup.context}, and the call asks for {context}")
        spec, context = setup.executor.spec, setup.context or context
    return states.init_state(spec, batch, capacity, dtype=dtype, context=context)


def sites(spec: Spec | AnyModel) -> dict[str, SiteInfo]:
    """Lists a model's sites: the values that can be captured or hooked.

    Args:
        spec: The model's description, such as `model.spec`, or the model.

    Returns:
        For each name, in the order of computation, its `axes`, `shape` and `meaning`. The shape has None for an axis
        whose size depends on the call.

    Examples:
        >>> jaxref.sites(model.spec)["3.mixer.pattern"]
        [batch, heads=9, time, keys] the softmax. Column j is position j
    """
    spec = spec.spec if isinstance(spec, Model) else spec
    spec = spec if isinstance(spec, Spec) else resolve(spec, "sites").executor.spec
    return {
        name: SiteInfo(tuple(axis for axis, _ in site.axes), tuple(size for _, size in site.axes), site.meaning)
        for name, (_, site) in all_sites(spec).items()
    }


def _with_context(spec: Spec, state: State, span: Span) -> tuple[State, Span, Any]:
    """Settles each sequence's context, and how many tokens a row may hold. If the host can tell, more is refused."""
    on_host = not any(isinstance(part, Tracer) for part in (span.start, span.lengths, span.context, state.first_call))
    xp: Any = np if on_host else jnp
    start, packed = xp.asarray(span.start)[:, None], span.segment_starts is not None
    ends = start[:, 0] + xp.asarray(span.lengths)
    reach: Any = span.context if packed else ends[:, None]  # where each sequence ends, as a position
    if state.first_call is None:
        context, limit = np.full(start.shape, state.context, np.int32), state.context
    else:
        begins_here = start <= (0 if span.segment_starts is None else span.segment_starts)
        context = xp.where(begins_here, reach, xp.asarray(state.first_call)[:, None])
        limit = xp.where(context > (spec.short_context or 0), reach, spec.short_context or 0)
        state = state.replace(first_call=jnp.asarray(context[:, -1]))
    span = span.replace(context=context if packed and state.first_call is not None else context[:, 0])
    room = xp.where((reach <= limit).all(axis=1), state.capacity, -1)
    if on_host:
        if ends.max() > state.capacity:
            raise CapacityError(
                f"the cache is full: row {ends.argmax()} would hold {ends.max()} tokens, "
                f"and its capacity is {state.capacity}"
            )
        for first_call, end in np.unique(
            np.stack(np.broadcast_arrays(context, reach), -1).reshape(-1, 2), axis=0
        ).tolist():
            require_room(spec, state.context, first_call, end, "init_state(context={})")
    return state, span, room


def _with_room_for_padding(rows: CallerRows, capacity: int, room: Any) -> Any:
    """A site has a column of keys for each row of the cache, and there padding takes a column too."""
    padding = rows.padding_before_last
    columns = rows.span.start + rows.span.lengths + padding
    if not isinstance(columns, Tracer) and columns.max() > capacity:
        raise CapacityError(
            f"to hook or capture attention's keys, the capacity must hold the padding too: row {columns.argmax()} "
            f"needs {columns.max()}, and has {capacity}"
        )
    return jnp.minimum(room, capacity - padding)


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
            if (ordered < 0).any() or (ordered >= router.experts).any() or (np.diff(ordered) == 0).any():
                raise InputError(
                    f"each route of layer {layer} must be different experts below {router.experts}, or all -1"
                )
        checked[layer] = forced.astype(np.int32)
    return checked


@jax.jit(static_argnames=("axis", "key_axis"))
def _blanked(array: Array, span: Span, room: Any, axis: int, key_axis: int | None = None) -> Array:
    """0 at padding, and NaN in a row that had no room."""
    shape = [array.shape[each] if each in (0, axis) else 1 for each in range(array.ndim)]
    ends, by_row = span.start + span.lengths, (-1, *[1] * (array.ndim - 1))
    if key_axis is not None:
        array = jnp.where(jax.lax.broadcasted_iota(jnp.int32, array.shape, key_axis) < ends.reshape(by_row), array, 0)
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = jnp.where((ends <= room).reshape(by_row), array, jnp.nan)
    return jnp.where(span.valid[:, : shape[axis]].reshape(shape), array, 0)
