"""A sequence that is prompted again and again, as in a chat. What a prompt shares with the last is not read twice."""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxref.generation.sampling import ChosenToken, Ranking, Rule, Sampler
from jaxref.kernels.span import Span
from jaxref.running.compiling import compiled_with
from jaxref.running.executor import Executor
from jaxref.running.one_token import StepOperands, step_operands, traced_step
from jaxref.running.options import Options
from jaxref.running.reader import Reader
from jaxref.state import State

TOKENS_A_CALL = 16  # few enough that the text still streams


class Rereading:
    def __init__(self, executor: Executor) -> None:
        self._reader, self._is_long = Reader(executor), False
        self._read: list[int] = []

    def continuation(
        self, prompt: np.ndarray, options: Options, sampler: Sampler, most: int, ends: Collection[int]
    ) -> Iterator[ChosenToken]:
        """Up to `most` choices. An end token is the last."""
        executor = self._reader.executor
        is_long = options.context > (executor.spec.short_context or 0)
        # A template may rewrite earlier turns, and LongRope's factors may have changed.
        if is_long != self._is_long or prompt[:-1].tolist()[: len(self._read)] != self._read:
            self._reader, self._read, self._is_long = Reader(executor), [], is_long
        reader, unread = self._reader, prompt[len(self._read) :].tolist()
        exact_noise = options.dtype == np.float64 or not sampler.rule.temperature  # the host adds it in float64
        while most:
            loops = len(unread) == 1 and exact_noise and reader.state is not None
            if loops and (operands := step_operands(executor, options)):
                choices = choices_after(operands, reader, unread[0], sampler, options.context, most, ends)
            else:
                choices = [sampler.choose(reader.next_logits([np.array(unread)], options)[0])]
            self._read += unread + [choice.token for choice in choices[:-1]]
            yield from choices
            unread, most = [choices[-1].token], 0 if choices[-1].token in ends else most - len(choices)


def choices_after(
    operands: StepOperands, reader: Reader, token: int, sampler: Sampler, context: int, most: int, ends: Collection[int]
) -> list[ChosenToken]:
    """Reads a token and chooses the next, several times in one program, so that a device does not wait for the host.

    At least one choice, and none after an end token. The reader reads `token`, and every choice but the last.
    """
    spec, dtype, most = operands.model.spec, operands.dtype, min(most, TOKENS_A_CALL)
    state, noise = reader.with_room(1, int(reader.positions[0]) + most, dtype), sampler.noise(TOKENS_A_CALL, spec.vocab)
    numbers = np.array([token, most, context], np.int32)
    reader.state, found = _loop(sampler.rule, frozenset(ends), operands, state, noise, numbers)
    count, rankings = jax.device_get(found)
    reader.positions = reader.positions + count
    return [sampler.accept(Ranking(*each)) for each in list(zip(*rankings, strict=True))[:count]]


@compiled_with("rule", "ends")
def _loop(
    rule: Rule, ends: frozenset[int], operands: StepOperands, state: State, noise: Any, numbers: Any
) -> tuple[State, tuple[Any, Ranking]]:
    spec, dtype, (token, most, context) = operands.model.spec, operands.dtype, numbers

    def step(carry: Any) -> Any:
        count, token, _, state, rankings = carry
        span = Span(token.reshape(1, 1), state.position, jnp.ones(1, jnp.int32), context[None])
        state, logits = traced_step(operands, state, span)
        ranking = rule.rank(jnp, logits[0], noise[count])
        goes_on = ranking.finite & ~jnp.isin(ranking.first, np.array(sorted(ends), int)) & (count + 1 < most)
        rankings = jax.tree.map(lambda kept, new: kept.at[count].set(new), rankings, ranking)
        return count + 1, ranking.first.astype(jnp.int32), goes_on, state, rankings

    shapes = jax.eval_shape(lambda: rule.rank(jnp, jnp.zeros(spec.vocab, dtype), noise[0]))
    rankings = jax.tree.map(lambda each: jnp.zeros(TOKENS_A_CALL, each.dtype), shapes)
    count, _, _, state, rankings = lax.while_loop(
        lambda carry: carry[2], step, (jnp.int32(0), token, jnp.bool(True), state, rankings)
    )
    return state, (count, rankings)
