"""Reads a token and chooses the next, several times in one program, so that a device does not wait for the host."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxref.generation.sampling import ChosenToken, Ranking, Rule, Sampler
from jaxref.kernels.span import Span
from jaxref.running.compiling import compiled_with
from jaxref.running.one_token import StepOperands, step_operands, traced_step
from jaxref.running.options import Options
from jaxref.running.reader import Reader
from jaxref.state import State

TOKENS_A_CALL = 16  # few enough that the text still streams


def loop_operands(reader: Reader, sampler: Sampler, options: Options) -> StepOperands | None:
    """None where the loop cannot run. Noise must be added in float64, as it is on the host."""
    exact_noise = options.dtype == np.float64 or not sampler.rule.temperature
    return step_operands(reader.executor, options) if exact_noise and reader.state is not None else None


def choices_after(
    operands: StepOperands, reader: Reader, token: int, sampler: Sampler, context: int, most: int, ends: Collection[int]
) -> list[ChosenToken]:
    """At least one choice, and none after an end token. The reader reads `token`, and every choice but the last."""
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
