"""Tells which of llama.cpp's positions went through BLAS, which does not round activations, and judges those finely.

The size of the error cannot tell, since a fault as large as that rounding would pass for it. Its direction can: an
engine that rounds its activations errs much as a run of ours does that rounds them, and a fault does not.
"""

import functools
from dataclasses import replace

import numpy as np

from jaxref.diagnosis.engine.noise import BLAS_LEAST
from jaxref.diagnosis.engine.simulator import Stage
from jaxref.diagnosis.floors.judgement import Judgement, routes_of
from jaxref.diagnosis.floors.routes import confirmed, judge
from jaxref.diagnosis.floors.scores import TINY, difference
from jaxref.diagnosis.precisions import Precision
from jaxref.errors import UnsupportedError
from jaxref.hooks.modes import Activations

# Logarithms of odds. No one row is enough, since another expert or a fault can spoil it.
BEYOND_DOUBT, MOST_FROM_A_ROW = 12.0, 5.0


def through_blas(stage: Stage, declared: Judgement) -> Judgement:
    """`declared` has passed with rounded activations allowed for. A batch comes first, and then decoded rows."""
    profile, rows = declared.standard.profile, len(stage.output.array)
    if profile.precision != Precision.LLAMA_CPP or not profile.narrows or rows < BLAS_LEAST:
        return declared
    odds = np.cumsum([0, *_odds_of_blas(declared)])
    if odds.max() <= BEYOND_DOUBT:
        return declared

    batch = replace(profile, through_blas=True)

    @functools.cache
    def finely(count: int) -> Judgement:
        batched = stage if count == rows else stage.until(stage.first_position + count)
        return confirmed(batched, judge(declared.standard.afresh(profile=batch), batched))

    # One decoded row would fail the finer floor, so a fault must show wherever the batch may have ended.
    plausible, likeliest = np.flatnonzero(odds >= odds.max() - BEYOND_DOUBT), int(odds.argmax())
    counts = [rows] * int(plausible[-1] == rows) + [likeliest, int(plausible[0])]
    finer = finely(count := next((count for count in counts if not finely(count).faulty), likeliest))
    # A pass is reported on all the rows, with the figures that hold for all.
    return (
        finer
        if finer.faulty or count == rows
        else replace(declared, standard=replace(declared.standard, profile=batch))
    )


def _odds_of_blas(declared: Judgement) -> np.ndarray:
    """For each row, the logarithm of the odds against its activations having been rounded. It is 0 if nothing tells."""
    stage, exact, profile = declared.stage, declared.exact, declared.standard.profile
    rounding = replace(profile, roundings=replace(profile.roundings, activations=Activations.GGML), narrows=False)
    changes = ({"routes": routes_of(exact.routings), "profile": rounding, "seed": seed} for seed in (1, 2, 3))
    try:
        runs = [outcome.values for outcome in declared.run_all(changes)]
    except UnsupportedError:  # these are not weights that llama.cpp could have read
        return np.zeros(len(exact.values))
    sound, *others = (difference(values, exact.values, stage.output) for values in runs)
    mark, sound, engine = (_direction(error, declared) for error in (np.add(*others), sound, declared.error(exact)))
    telling = mark.any(axis=1)
    if telling.sum() < BLAS_LEAST:
        return np.zeros(len(mark))
    rounded, found, by_chance = ((mark * each).sum(axis=1) for each in (sound, engine, np.roll(sound, 1, axis=0)))
    expected = max(rounded[telling].mean(), 0)
    variance = max(rounded[telling].var(), np.square(by_chance[telling]).mean(), TINY)
    odds = np.clip(expected * (expected / 2 - found) / variance, -MOST_FROM_A_ROW, MOST_FROM_A_ROW)
    return odds * telling * declared.scores.independent_rows / len(declared.scores.judged)


def _direction(error: np.ndarray, declared: Judgement) -> np.ndarray:
    """Rows of length 1, without their shift and their scale, which rule rounding errors and faults alike."""
    known = declared.stage.output.known
    weights = (1.0 if known is None else known) / declared.floor.astype(np.float64)
    rows = list[np.ndarray]()
    for each in (weights, declared.exact.values * weights, error * weights):
        length = np.linalg.norm(each, axis=1, keepdims=True)
        for earlier in rows:
            each = each - earlier * (each * earlier).sum(axis=1, keepdims=True)
        left = np.linalg.norm(each, axis=1, keepdims=True)
        rows.append(np.divide(each, left, out=np.zeros_like(each), where=left > 1e-9 * length))
    return rows[-1]
