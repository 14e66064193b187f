"""`jaxref.generate`."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.core import Tracer
from jaxtyping import Bool, Float, Int, UInt32

from jaxref.boundary.meshes import on_callers_mesh
from jaxref.boundary.tokens import as_sequence, positive
from jaxref.corpus.encoder import Encoder
from jaxref.corpus.files import Text
from jaxref.errors import InputError
from jaxref.generation.choosing import Chooser
from jaxref.generation.continuation import LONGEST, Continuation, require_finite_choice, require_within_limit, room_for
from jaxref.generation.loop import Progress, Rows, generated
from jaxref.generation.scheduling import Scheduler
from jaxref.hooks.calls import table_of
from jaxref.hooks.modes import EXACT, Arithmetic
from jaxref.kernels.precision import compute_dtype
from jaxref.kernels.span import pad_time
from jaxref.kernels.tiles import bucket
from jaxref.pure import forward
from jaxref.reference import AnyModel, Reference, Setup, resolve
from jaxref.running.advancing import laid_out
from jaxref.running.options import Options
from jaxref.running.placeholders import Images
from jaxref.running.rows import CallerRows
from jaxref.running.watching import Hooks
from jaxref.state import init_state


class Generated(struct.PyTreeNode):
    """What `generate` gives. It is a pytree. After a row's length, its tokens and log-probabilities are 0.

    Attributes:
        tokens: [batch, max_tokens]: the new tokens, without the prompts.
        lengths: [batch]: how many each row made. A token that stopped it is its last, and counts.
        log_probs: [batch, max_tokens]: each token's, as the model and its hooks give it, whatever the temperature.
        out_of_room: [batch]: whether the row stopped early, since its context or its learned positions were used up.
    """

    tokens: Int[Array, "batch max_tokens"]
    lengths: Int[Array, " batch"]
    log_probs: Float[Array, "batch max_tokens"]
    out_of_room: Bool[Array, " batch"]


@on_callers_mesh("prompts")
def generate(
    model: AnyModel,
    prompts: Sequence[Any] | Int[Array, "batch time"] | Any,
    max_tokens: int = 64,
    temperature: float | Array = 0.0,
    top_k: int | None = None,
    top_p: float | Array = 1.0,
    key: Any = None,
    stop: int | Iterable[int] | None = None,
    hooks: Hooks | None = None,
    *,
    lengths: Int[Array, " batch"] | Any = None,
    attention_mask: Any = None,
    dtype: Any = np.float64,
    context: int | None = None,
    arithmetic: Arithmetic = EXACT,
    images: Images | None = None,
) -> Generated:
    """Continues a batch of prompts of any lengths. A row's tokens do not depend on the others, except at near ties.

    Called directly, it runs as many rows at once as fit, and a row that finishes gives its place to the next. Under
    `jit`, with hooks or on a mesh, all the rows go together. It has no gradient: for that, call `log_probs`.

    Args:
        model: From `jaxref.load`. Or a name, or a `Reference`, which brings its roundings, hooks, flips, context and
            budget, and not the tokens that it has read.
        prompts: A list of sequences of ids, or of texts, or an array of ids, [batch, time].
        max_tokens: The most new tokens in a row. It is static under `jit`, as `top_k` and `stop` are.
        temperature: What divides the logits. 0 always takes the likeliest token.
        top_k: Sample among the likeliest so many tokens.
        top_p: Of those, sample among the fewest likeliest whose probabilities sum to this.
        key: From `jax.random.key`, for a temperature above 0. With one for each row, a row's place does not matter.
        stop: The ids that end a row. None means the model's end tokens, and () none.
        hooks: As in `forward`. A hook sees the prompts in one call, and then each new token in a call of its own.
        lengths: For an array of prompts, [batch]: how many of each row's tokens come before its padding.
        attention_mask: In place of `lengths`: 1 at a row's tokens, and 0 at its padding.
        dtype: float64, which needs x64 mode, or float32.
        context: The most tokens that a row may read. LongRope chooses its factors by it, or else by each prompt's
            length, and a row that began with the short ones stops where they end.
        arithmetic: The roundings to make, as an engine does.
        images: The processor's outputs for the prompts' images, as in `forward`. All the rows then go together.

    Returns:
        The new tokens, their number in each row, and their log-probabilities.

    Raises:
        InputError: A prompt is empty, or has a token out of range. Under `jit`, where nothing can raise, that row ends
            with the token -1 and a log-probability of NaN. So does one whose logits are not finite.
        CapacityError: A prompt exceeds the context.

    Examples:
        >>> out = jaxref.generate(model, [[5, 6, 7], [8]], max_tokens=4, temperature=0.8, key=jax.random.key(0))
        >>> out.tokens.shape
        (2, 4)
    """
    model = Reference.load(model) if isinstance(model, str | os.PathLike) else model  # so that it is read once
    setup, max_tokens, dtype = resolve(model, "generate"), positive("max_tokens", max_tokens), compute_dtype(dtype)
    if context is not None and setup.context not in (None, positive("context", context)):
        raise InputError(f"the Reference's context is {setup.context}, and the call asks for {context}")
    setup = setup._replace(context=setup.context or context)
    chooser = Chooser.of(temperature, top_k, top_p, _ends(setup, stop))
    if key is None and chooser.temperature is not None:
        raise InputError("sampling needs a key, such as key=jax.random.key(0)")
    prompts, lengths = _as_array(setup, prompts, lengths, attention_mask)
    rows = CallerRows.of(setup.executor.spec, prompts, lengths, attention_mask, images=images, exact=True)
    if not isinstance(rows.span.lengths, Tracer) and not rows.span.lengths.all():
        raise InputError(f"prompt {rows.span.lengths.argmin()} is empty")
    seeds, flips = _seeds(key, len(prompts)), table_of(setup.flips) if setup.flips else None
    options = Options(0, dtype, setup.rounding(arithmetic), flips, watch=setup.watching(hooks))
    if not (options.watch or images) and not _must_go_together(model, prompts, rows.span, seeds, chooser):
        return _scheduled(setup, options, chooser, rows, np.asarray(seeds), max_tokens)

    spec, starts = setup.executor.spec, rows.span.lengths
    capacity = bucket(rows.time + min(max_tokens, room_for(spec, LONGEST, setup.context)))
    state = init_state(spec, len(prompts), capacity, dtype=dtype, context=setup.context)
    room: Any = room_for(spec, LONGEST, setup.context)
    if setup.context is None and spec.short_context:
        state = state.replace(context=None, first_call=state.position)
        room = jnp.where(starts > spec.short_context, room, room_for(spec, 1, None))
    asked = {"arithmetic": arithmetic, "attention_mask": attention_mask, "hooks": hooks, "images": images}
    first = forward(model, state, prompts, lengths, logits="last", **asked)
    logits = jnp.where(((starts > 0) & (starts <= room))[:, None, None], first.logits, jnp.nan)
    most = jnp.clip(room - starts + 1, 1, max_tokens)
    contexts = jnp.full_like(most, min(setup.context, LONGEST)) if setup.context else starts
    begun, progress = Rows(laid_out(setup.executor, first.state), logits), Progress(most, 0 * most, contexts, seeds)
    _, progress, choices = generated(setup.executor, options, chooser, begun, progress, max_tokens)
    last = jnp.take_along_axis(choices.token, progress.made[:, None] - 1, axis=1)
    out_of_room = (progress.made < max_tokens) & (last != chooser.ends).all(axis=1)
    if not isinstance(last, Tracer) and last.is_fully_addressable:
        for number, (token, total) in enumerate(
            zip(last[:, 0].tolist(), (starts + progress.made).tolist(), strict=True)
        ):
            require_finite_choice(token, f"prompt {number}")
            require_within_limit(spec, total * bool(out_of_room[number]))
    return Generated(choices.token, progress.made, choices.log_prob, out_of_room)


def _scheduled(
    setup: Setup, options: Options, chooser: Chooser, rows: CallerRows, seeds: np.ndarray, max_tokens: int
) -> Generated:
    prompts = zip(np.asarray(rows.span.tokens), rows.span.lengths.tolist(), seeds.tolist(), strict=True)
    wanted = [
        Continuation(tokens[:length], max_tokens, number, high << 32 | low, setup.context, f"prompt {row}")
        for row, (tokens, length, (high, low, number)) in enumerate(prompts)
    ]
    for _ in Scheduler(setup.executor, options, chooser).advances(sorted(wanted, key=lambda each: -len(each.prompt))):
        pass
    tokens, log_probs = (np.zeros((len(wanted), max_tokens), kind) for kind in (np.int32, options.dtype))
    for row, each in enumerate(wanted):
        tokens[row, : len(each.tokens)], log_probs[row, : len(each.tokens)] = each.tokens, each.log_probs
    lengths = np.array([len(each.tokens) for each in wanted], np.int32)
    return jax.device_put(Generated(tokens, lengths, log_probs, np.array([each.stop == "context" for each in wanted])))  # type: ignore[arg-type]


def _must_go_together(*arguments: Any) -> bool:
    """Whether the call is under a transformation, or on a mesh, where the host cannot move rows about."""
    arrays = [each for each in jax.tree.leaves((arguments, jax.device_put(0))) if isinstance(each, Array)]
    return any(isinstance(each, Tracer) or len(each.sharding.device_set) > 1 for each in arrays)


def _ends(setup: Setup, stop: Any) -> list[int]:
    if stop is None:
        return [each for each in setup.executor.weights.origin.end_tokens if 0 <= each < setup.executor.spec.vocab]
    ids = list(stop) if isinstance(stop, Iterable) and getattr(stop, "ndim", None) != 0 else [stop]
    if isinstance(stop, str) or any(isinstance(each, str | Tracer) for each in ids):
        raise InputError(f"stop takes token ids, which under jit must be static, and not {stop!r}")
    return as_sequence(ids, setup.executor.spec.vocab).tolist() if ids else []


def _as_array(setup: Setup, prompts: Any, lengths: Any, attention_mask: Any) -> tuple[Any, Any]:
    """A list of prompts, padded on the right, with their lengths."""
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise InputError(f"prompts must be a list of prompts, not a {type(prompts).__name__}: for one, pass [prompt]")
    if hasattr(prompts, "shape") or lengths is not None or attention_mask is not None:
        return prompts, lengths
    encoder, rows = Encoder(setup.executor.weights), list[Any]()
    spec = setup.executor.spec
    for number, prompt in enumerate(prompts):
        if not isinstance(prompt, Iterable) or getattr(prompt, "ndim", None) == 0:
            raise InputError("prompts must be a list of prompts, not of ids: for one, pass [prompt]")
        if not len(prompt):  # type: ignore[arg-type]
            raise InputError(f"prompt {number} is empty")
        if isinstance(prompt, str):
            rows.append(encoder.sequence(Text(f"prompt {number}", prompt)))
        elif any(isinstance(each, Tracer) for each in jax.tree.leaves(prompt)):
            rows.append(jnp.asarray(prompt))
        else:
            rows.append(as_sequence(prompt, spec.vocab, spec.placeholder))
    if not rows:
        raise InputError("there are no prompts")
    joined = jnp.concatenate if any(isinstance(row, Tracer) for row in rows) else np.concatenate
    lengths = np.array(list(map(len, rows)))
    return joined([pad_time(row[None], lengths.max()) for row in rows]), lengths


def _seeds(key: Any, batch: int) -> UInt32[Array, "batch 3"] | Any:
    if key is None:
        return np.zeros((batch, 3), np.uint32)
    if getattr(key, "dtype", None) == np.uint32:
        key = jax.random.wrap_key_data(key)
    if not isinstance(key, Array) or not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        raise InputError(f"key must come from jax.random.key, and not be {key!r}")
    if key.shape not in ((), (batch,)):
        raise InputError(f"give one key, or one for each of the {batch} prompts, and not keys of shape {key.shape}")
    numbers = np.zeros(batch, np.uint32) if key.shape else np.arange(batch, dtype=np.uint32)
    return _words_and_numbers(key.reshape(-1), numbers)


@jax.jit
def _words_and_numbers(keys: Array, numbers: Array) -> Array:
    """A key of any kind becomes two words, as `jax.random.key(seed)` has those of its seed."""
    data = jax.random.key_data(keys)
    words = data.reshape(len(data), -1, 2).sum(axis=1, dtype=np.uint32)
    return jnp.column_stack([jnp.broadcast_to(words, (len(numbers), 2)), numbers])
