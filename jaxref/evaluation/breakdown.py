"""What each of an engine's roundings costs, alone and together."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxref.arithmetic.modes import EXACT, Arithmetic
from jaxref.evaluation.scoring import run_in_chunks
from jaxref.evaluation.windows import Window
from jaxref.running.driver import Driver, Options

POSITIONS_AT_ONCE = 64


@dataclass(frozen=True)
class Cost:
    """`kl` is the mean divergence from the exact run, in nats."""

    name: str
    arithmetic: Arithmetic
    nll: float
    kl: float


def variants(arithmetic: Arithmetic) -> dict[str, Arithmetic]:
    alone = {name: Arithmetic(**{name: mode}) for name, mode in vars(arithmetic).items() if mode != "exact"}
    return {"exact": EXACT} | alone | {"all": arithmetic}


@jax.jit
def _log_probabilities(logits: Array) -> Array:
    return jax.nn.log_softmax(logits)


@jax.jit
def _loss_and_divergence(exact: Array, rounded: Array, targets: Array) -> Array:
    loss = -jnp.take_along_axis(rounded, targets[:, None], axis=-1)[:, 0]
    return jnp.stack([loss, (jnp.exp(exact) * (exact - rounded)).sum(axis=-1)])


def breakdown(
    driver: Driver, windows: Iterable[Window], options: Options, advance: Callable[[int], None] = lambda tokens: None
) -> list[Cost]:
    named = variants(options.arithmetic)
    runs = {arithmetic: replace(options, arithmetic=arithmetic) for arithmetic in named.values()}
    totals, count = {arithmetic: np.zeros(2) for arithmetic in runs}, 0
    for window in windows:
        chunks = [run_in_chunks(driver, [[window.tokens[:-1]]], run) for run in runs.values()]
        for side_by_side in zip(*chunks, strict=True):
            start, streams = side_by_side[0][0], [passes[0].stream for _, passes in side_by_side]
            for offset in range(0, streams[0].shape[1], POSITIONS_AT_ONCE):
                tiles = [stream[:, offset : offset + POSITIONS_AT_ONCE] for stream in streams]
                predicted = start + offset + 1 + np.arange(tiles[0].shape[1], dtype=np.int32)
                scored = (predicted >= window.first_scored) & (predicted < len(window.tokens))
                if not scored.any():
                    continue
                pairs = zip(tiles, runs.values(), strict=True)
                sides = [_log_probabilities(driver.logits(tile, predicted[:1] - 1, run)[0]) for tile, run in pairs]
                targets = window.tokens.take(predicted, mode="clip")
                for arithmetic, side in zip(runs, sides, strict=True):
                    totals[arithmetic] += np.asarray(_loss_and_divergence(sides[0], side, targets))[:, scored].sum(
                        axis=1
                    )
        count += window.scored
        advance(window.scored)
    return [Cost(name, arithmetic, *(totals[arithmetic] / count).tolist()) for name, arithmetic in named.items()]
