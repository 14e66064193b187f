"""The one loop that generates: each row chooses a token, and then reads it.

Under a transformation, and on an accelerator whose weights are stacked, it is a `while_loop`. Otherwise Python repeats
the same step, so that equal blocks share a compiled program and a streamed model can be read.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.core import Tracer
from jaxtyping import Bool, Float, Int, UInt32

from jaxref.generation.choosing import Choice, Chooser, is_token
from jaxref.kernels.span import Span
from jaxref.running.advancing import advanced
from jaxref.running.compiling import compiled_with
from jaxref.running.executor import Executor
from jaxref.running.mesh import on_every_device, on_host, split_by_rows
from jaxref.running.one_token import StepOperands, step_operands
from jaxref.running.options import Options
from jaxref.running.programs import program
from jaxref.state import State, after_images


class Progress(struct.PyTreeNode):
    """Where each row stands. One that has nothing `left` to make is finished."""

    left: Int[Array, " batch"] | Any
    made: Int[Array, " batch"] | Any
    context: Int[Array, " batch"] | Any
    seeds: UInt32[Array, "batch 3"] | Any  # a key's two words, and the row's number


class Rows(struct.PyTreeNode):
    """Sequences that have read all their tokens, and are about to choose the next."""

    state: State
    logits: Float[Array, "batch 1 vocab"]
    seen: Bool[Array, "batch vocab"] | Any = None  # for a penalty on repeats


def generated(
    executor: Executor, options: Options, chooser: Chooser, rows: Rows, progress: Progress, steps: int, fewest: int = 1
) -> tuple[Rows, Progress, Choice]:
    """Up to `steps` choices for each row, as [batch, steps] with 0 after its last. It takes over the rows' caches.

    It returns early once fewer than `fewest` rows are unfinished. A row does not read the token that finishes it.
    """
    whole, real = (np.zeros((len(rows.logits), steps), kind) for kind in (np.int32, options.dtype))
    choices = Choice(whole, real, *((real, whole) if chooser.margins else ()))
    chooser = on_every_device(chooser.for_logits(options.dtype).replace(hooked=bool(options.watch)), executor.mesh)
    rows, progress, choices = split_by_rows((rows, progress, choices), executor.mesh)
    if operands := step_operands(executor, options):
        return _as_one_program(operands, chooser, rows, progress, choices, np.int32(fewest))
    return _repeated(executor, options, chooser, rows, progress, choices, fewest)


@compiled_with(donated="rows")
def _as_one_program(
    operands: StepOperands, chooser: Chooser, rows: Rows, progress: Progress, choices: Choice, fewest: Any
) -> tuple[Rows, Progress, Choice]:
    options = Options(0, operands.dtype, operands.arithmetic, operands.flips)
    return _repeated(Executor(operands.model), options, chooser, rows, progress, choices, fewest)


def _repeated(
    executor: Executor, options: Options, chooser: Chooser, rows: Rows, progress: Progress, choices: Choice, fewest: Any
) -> tuple[Rows, Progress, Choice]:
    steps = choices.token.shape[1]

    def step(carry: tuple) -> tuple:
        number, _, rows, progress, choices = carry
        given = rows.logits, rows.seen, rows.state.position, progress, choices
        span, seen, progress, choices = _choose(None, executor.mesh, (chooser, number), given)
        unfinished = (span.lengths if isinstance(span.lengths, Tracer) else on_host(span.lengths)).sum(dtype=np.int32)
        if isinstance(unfinished, Tracer) or unfinished:
            finished = executor.run(after_images(rows.state, span), rows.state, options)
            rows = Rows(advanced(finished, executor.mesh, in_place=True), executor.all_logits(finished), seen)
        return number + 1, (unfinished >= fewest) & (number + 1 < steps), rows, progress, choices

    carry = np.int32(0), np.True_, rows, progress, choices
    while not any(isinstance(each, Tracer) for each in (carry[1], carry[2].logits, *jax.tree.leaves(carry[3]))):
        if not carry[1]:
            return carry[2:]
        carry = step(carry)
    return lax.while_loop(lambda carry: carry[1], step, carry)[2:]


@program
def _choose(_: None, common: tuple[Chooser, Array], given: tuple) -> tuple[Span, Any, Progress, Choice]:
    """The span holds each row's choice, unless that has finished it."""
    (chooser, number), (logits, seen, position, progress, choices) = common, given
    choice, chooses = chooser.choose(logits[:, 0], progress.seeds, progress.made, seen), progress.left > 0
    here = chooses[:, None] & (jnp.arange(choices.token.shape[1], dtype=jnp.int32) == number)
    choices = jax.tree.map(lambda kept, new: jnp.where(here, new[:, None], kept), choices, choice)
    goes_on = chooses & (choice.token[:, None] != chooser.ends).all(axis=1)
    progress = progress.replace(left=jnp.where(goes_on, progress.left - 1, 0), made=progress.made + chooses)
    reads = (progress.left > 0).astype(jnp.int32)
    seen = None if seen is None else seen | is_token(choice.token, seen.shape[1])
    return Span((choice.token * reads)[:, None], position, reads, progress.context), seen, progress, choices
