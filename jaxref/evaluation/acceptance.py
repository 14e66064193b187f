"""How often a correct engine accepts its drafter's first guess, when the text so far is a given one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxref.corpus.windows import Window
from jaxref.drafter import steps_of
from jaxref.evaluation.tally import ACCEPTANCES, DRAFTED, LIKELIEST, NLL
from jaxref.kernels.span import Span
from jaxref.kernels.tiles import bucket
from jaxref.running.batching import batched
from jaxref.running.drafting import DraftExecutor, from_target
from jaxref.running.executor import Executor, Pass
from jaxref.running.mesh import filled, on_host
from jaxref.running.options import Options
from jaxref.running.watching import Watch

ROWS_AT_ONCE = 64  # whose logits exist together, in each window
MOST_WINDOWS = 4


@jax.jit
def chances(target: Float[Array, "batch time vocab"], draft: Float[Array, "batch time vocab"]) -> tuple[Array, ...]:
    """That a guess is accepted, from both logits, in the order of `ACCEPTANCES`."""
    p, q, guess = jax.nn.softmax(target), jax.nn.softmax(draft), draft.argmax(axis=-1)
    greedy = (target.argmax(axis=-1) == guess).astype(p.dtype)
    return greedy, jnp.minimum(p, q).sum(axis=-1), jnp.take_along_axis(p, guess[..., None], -1)[..., 0]


def acceptances(
    executor: Executor, windows: Iterable[Window], options: Options, batch: int | None
) -> Iterator[dict[str, np.ndarray]]:
    """With the loss, for each scored token. Nothing is `DRAFTED` for a window's second."""
    (drafter,), drafting = steps_of(executor.spec, 1), None
    watched = replace(options, watch=Watch(captures=drafter.sites_read))
    for rows in batched(executor, windows, max(1, options.context - 1), batch, length=Window.read, most=MOST_WINDOWS):
        drafting = drafting or DraftExecutor(executor, drafter)
        tokens, time = filled([window.tokens for window in rows], executor.mesh), bucket(max(map(Window.read, rows)))
        context = options.context if options.declared else list(map(len, tokens))
        span, following = (Span.of([row[part] for row in tokens], time, context=context) for part in np.s_[:-1, 1:])
        target = executor.run(span, None, watched)
        executor.capture_in_head(target, with_product=False)
        following = following.replace(origin=np.full_like(span.start, drafter.first_position))
        draft = drafting.step(following, None, from_target(drafter, target.captured), options)

        scored = jax.tree.map(on_host, executor.likelihood(replace(target, options=options), following.tokens))
        tiles = [_compared(executor, target, drafting, draft, first) for first in range(0, time, ROWS_AT_ONCE)]
        # The drafter's row i predicts what the target's row i + 1 does.
        accepted = np.pad(np.concatenate(tiles, axis=-1), [(0, 0), (0, 0), (1, 0)])
        for row, window in enumerate(rows):
            own = row, window.predicting
            measures = {NLL: scored.loss[own], LIKELIEST: (scored.target == scored.peak)[own]}
            measures[DRAFTED] = np.arange(time)[window.predicting] > 0
            yield measures | {name: each[own] for name, each in zip(ACCEPTANCES, accepted, strict=True)}


def _compared(executor: Executor, target: Pass, drafting: DraftExecutor, draft: Pass, first: int) -> np.ndarray:
    size = min(ROWS_AT_ONCE, draft.stream.shape[1])
    logits = executor.logits(*executor.window(target.stream, target.span, first + 1, size), draft.options)
    stream, span = drafting.window(draft.stream, draft.span, first, size)
    guessed = drafting.proposals(replace(draft, span=span, flow=draft.flow._replace(stream=stream)))
    return np.array(list(map(on_host, chances(logits, guessed))))
