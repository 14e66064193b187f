"""A hook that asks for whole values, and so selects every plain form."""

from flax import struct

from jaxref.hooks.scope import Hook
from jaxref.kernels.span import Span
from jaxref.kernels.tiles import bucket
from jaxref.running.executor import Executor
from jaxref.running.options import Options


class Watcher(Hook):
    by_tile = False
    see: object = struct.field(pytree_node=False)

    def wants(self, site):
        return True

    def __call__(self, site, value, at, **context):
        self.see(site, value, at)
        return value


def watched(model, rows, see, state):
    """The logits of some sequences."""
    span = Span.of(rows, bucket(max(map(len, rows))), state.position, state.context)
    options = Options(0, hooks=dict.fromkeys((None, *range(model.spec.layers)), (Watcher(see),)))
    executor = Executor(model)
    finished = executor.run(span, state, options)
    return executor.logits(finished.stream, span, options)
