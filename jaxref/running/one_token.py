"""One token of each row as one program. On an accelerator, each further program would cost as much as the work."""

from typing import Any, cast

import numpy as np
from flax import struct
from jax import Array

from jaxref.hooks.modes import Arithmetic
from jaxref.kernels.span import Span
from jaxref.loading.layout import Layout
from jaxref.loading.origin import Origin
from jaxref.model import Model
from jaxref.running.advancing import advanced, caches_of, with_caches, without_caches
from jaxref.running.compiling import compiled_with
from jaxref.running.executor import Executor
from jaxref.running.options import Options
from jaxref.state import State, after_images

NO_LAYOUT, NO_ORIGIN = Layout({}, ()), Origin()


class StepOperands(struct.PyTreeNode):
    """An executor's weights and options, in a form that a program can take."""

    model: Model
    flips: Any
    dtype: np.dtype = struct.field(pytree_node=False)
    arithmetic: Arithmetic = struct.field(pytree_node=False)


def step_operands(executor: Executor, options: Options) -> StepOperands | None:
    """None where there is no scan, so that every block would be compiled again, or where a run keeps more."""
    if not executor.stacked or not options.uniform or options.watch:
        return None
    # Without its layout or its origin, which each call would compare with those that the program was compiled for.
    model = Model(executor.spec, NO_LAYOUT, executor.held.outer, cast(Any, executor.stacked), origin=NO_ORIGIN)
    return StepOperands(model, options.flips, options.dtype, options.arithmetic)


def traced_step(operands: StepOperands, state: State, span: Span) -> tuple[State, Array]:
    executor, options = Executor(operands.model), Options(0, operands.dtype, operands.arithmetic, operands.flips)
    finished = executor.run(after_images(state, span), state, options)
    return advanced(finished), executor.logits(finished.stream, span, options)[:, 0]


def step(operands: StepOperands, state: State, span: Span) -> tuple[State, Array]:
    """The next state, which takes over this one's KV buffers, and the logits."""
    rest, caches = state.replace(blocks=without_caches(state.blocks)), caches_of(state.blocks)
    return _packed_step(operands, rest, caches, np.array([span.tokens[:, 0], span.start, span.lengths, span.context]))


@compiled_with(donated="caches")
def _packed_step(operands: StepOperands, rest: State, caches: Any, numbers: Any) -> tuple[State, Array]:
    """The span comes as one array, since each array is a transfer."""
    state = rest.replace(blocks=with_caches(rest.blocks, caches))
    return traced_step(operands, state, Span(numbers[0, :, None], numbers[1], numbers[2], numbers[3]))
