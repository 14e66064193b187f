"""One token of each row as one program. On an accelerator, each further program would cost as much as the work."""

from typing import Any, NamedTuple

import numpy as np
from flax import struct
from jax import Array

from jaxref.hooks.modes import Arithmetic
from jaxref.kernels.span import Span
from jaxref.running.advancing import advanced, caches_of, with_caches, without_caches
from jaxref.running.compiling import compiled
from jaxref.running.executor import Executor
from jaxref.running.options import Options
from jaxref.running.residence import Residence
from jaxref.running.stacking import Stacked
from jaxref.spec import Spec
from jaxref.state import State


class Settings(NamedTuple):
    spec: Spec
    dtype: np.dtype
    arithmetic: Arithmetic


class Stepper(struct.PyTreeNode):
    """An executor and its options, in a form that a program can take."""

    settings: Settings = struct.field(pytree_node=False)
    weights: Any
    flips: Any

    @classmethod
    def of(cls, executor: Executor, options: Options) -> "Stepper | None":
        """None where there is no scan, so that every block would be compiled again, or where a run keeps more."""
        residence = executor.residence
        if not isinstance(residence.blocks, Stacked) or not options.uniform or options.watch:
            return None
        settings = Settings(executor.spec, options.dtype, options.arithmetic)
        return cls(settings, (residence.outer, residence.blocks), options.flips)

    def traced(self, state: State, span: Span) -> tuple[State, Array]:
        spec, dtype, arithmetic = self.settings
        executor, options = Executor(Residence(spec, *self.weights)), Options(0, dtype, arithmetic, self.flips)
        finished = executor.run(span, state, options)
        return advanced(finished), executor.logits(finished.stream, span, options)[:, 0]

    def step(self, state: State, span: Span) -> tuple[State, Array]:
        """The next state, which takes over this one's KV buffers, and the logits."""
        rest, caches = state.replace(blocks=without_caches(state.blocks)), caches_of(state.blocks)
        return _step(self, rest, caches, np.array([span.tokens[:, 0], span.start, span.lengths, span.context]))


def _packed_step(stepper: Stepper, rest: State, caches: Any, numbers: Any) -> tuple[State, Array]:
    """The span comes as one array, since each array is a transfer."""
    state = rest.replace(blocks=with_caches(rest.blocks, caches))
    return stepper.traced(state, Span(numbers[0, :, None], numbers[1], numbers[2], numbers[3]))


_step = compiled(_packed_step, donated="caches")
