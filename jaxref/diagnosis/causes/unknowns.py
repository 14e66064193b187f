"""Treats one value as unknown, fits it to the dump, and judges it on positions that took no part in the fit.

Whole positions are kept out, since the entries of one can follow from each other, as logits do from a narrow stream.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.sparse.linalg import LinearOperator, lsqr

from jaxref.diagnosis.causes.hypotheses import Estimate
from jaxref.diagnosis.causes.screen import Places, Screen
from jaxref.diagnosis.engine.leftovers import RECURRENT, Leftovers
from jaxref.diagnosis.engine.simulator import Trial
from jaxref.diagnosis.floors.judgement import Judgement
from jaxref.diagnosis.floors.scores import NOTICEABLE, difference
from jaxref.hooks.sites import Holds, Site
from jaxref.kernels.tiles import bucket

KEPT_OUT = 4  # one position in so many
ROUNDS, STEPS = 8, 60
# All fitted.
LEFT, LEFT_IN_LATER_STAGES = 0.35, 0.5  # of the error beyond rounding, at the median position that was kept out
ENOUGH, STALLED = 0.15, 0.9  # the fit ends under this share, or over this much of that of two rounds before
NO_RIVAL = 1.3  # times as much as the cause leaves
MOST_CHANNELS = 1 << 14


def states(screen: Screen, scope: Places) -> Iterator[Estimate]:
    start, cached = screen.onset, screen.sites(scope, Holds.CACHED)
    keys = [site for site in cached if site.call == "key"]
    if screen.simulator.streams or (screen.dear and len(scope) > 2):  # a fit takes about a thousand runs
        return

    def fits(holds: Sequence[Holds], faulty: Judgement) -> bool:
        own = screen if faulty is screen.faulty else Screen(faulty)
        return own is screen or _left(own, own.sites(own.scope, *holds), start) < LEFT_IN_LATER_STAGES

    for cause, words, holds in (
        ("foreign_state", f"position {start} finds a recurrent state that is another's, or stale", RECURRENT),
        ("cache_rows", f"the cache holds other keys and values before position {start}", (Holds.CACHED,) * (start > 0)),
    ):
        if (left := _left(screen, screen.sites(scope, *holds), start)) > LEFT:
            continue
        # Other rows can also stand for wrong positions, which change only the keys, or for a wrong mask.
        rivals = () if holds is RECURRENT else (keys, screen.sites(scope, Holds.ATTENDED))
        if all(_left(screen, rival, start) > NO_RIVAL * left for rival in rivals):
            places = tuple(place for place in scope if screen.sites([place], *holds))
            remark = f"Once fitted, that leaves {left:.0%} of the error at positions that were kept out of the fit."
            yield Estimate(cause, words, places, functools.partial(fits, holds), remark)
            return


def _left(screen: Screen, sites: Sequence[Site], start: int) -> float:
    """The share of the error that Gauss-Newton steps leave at the median position that is kept out."""
    stage, simulator, output = screen.stage, screen.simulator, screen.stage.output
    parts = [part for part in screen.parts(screen.scope) if any(site in sites for site in part.sites)]
    blank = [Leftovers.none(start, bucket(len(stage.tokens)), part.sites, sites) for part in parts]
    before, used = screen.squares(screen.error), screen.shown & (screen.positions >= start)
    kept_out = used & (np.cumsum(used) % KEPT_OUT == 0)
    if not parts or (judged := kept_out & (before > (2 * NOTICEABLE) ** 2)).sum() < 3:
        return 1.0
    zeros, unflatten = ravel_pytree([each.changes for each in blank])

    def residual(changes: Any) -> Any:
        leftovers = (each.replace(changes=own) for each, own in zip(blank, unflatten(changes), strict=True))
        faults = {part.place: part.sound.replace(leftovers=each) for part, each in zip(parts, leftovers, strict=True)}
        values = simulator.read(simulator.start(stage, Trial(screen.planted | faults)), stage)
        return (difference(-values, -output.array, output) / screen.judgement.floor).astype(np.float64)

    changes, shares = np.asarray(zeros), [1.0]
    for _ in range(ROUNDS):
        error, forwards = jax.linearize(residual, changes)
        squares = screen.squares(error := np.asarray(error))
        shares.append(float(np.sqrt(np.median(((squares - 1).clip(0) / before.clip(1))[judged]))))
        if not ENOUGH < shares[-1] < STALLED * (shares[-3] if len(shares) > 3 else np.inf):
            break
        # What is still unexplained counts as noise, so that early steps are short, and a rerouted token is no matter.
        changes = _stepped(changes, error, forwards, ((used & ~kept_out) / np.sqrt(1 + squares))[:, None])
    return min(shares)


def _stepped(changes: np.ndarray, error: np.ndarray, forwards: Callable[[Any], Any], weights: np.ndarray) -> np.ndarray:
    """Least squares, with a prior that a change is about as large as the state."""
    backwards = jax.linear_transpose(forwards, changes)
    slopes = LinearOperator(
        (error.size, changes.size),
        lambda step: np.ravel(weights * np.asarray(forwards(step))),
        lambda pull: np.asarray(backwards(weights * pull.reshape(error.shape))[0]),
        dtype=np.float64,
    )
    return lsqr(slopes, slopes @ changes - np.ravel(weights * error), damp=1.0, iter_lim=STEPS, x0=changes)[0]


def channels(screen: Screen) -> Iterator[Estimate]:
    """The order of the channels in a site that the engine gave."""
    given, own, rows = screen.stage.output.array, screen.exact.values, np.flatnonzero(screen.shown)[::2]
    wrong = np.flatnonzero(np.median(np.abs(screen.error[rows]), axis=0) > NOTICEABLE)
    if screen.stage.end != "site" or len(rows) < 4 or not 1 < len(wrong) <= MOST_CHANNELS:
        return
    theirs, ours, order = given[rows][:, wrong], own[rows][:, wrong].astype(given.dtype), np.arange(own.shape[1])
    order[wrong] = wrong[(theirs.T @ ours - np.square(ours).sum(axis=0) / 2).argmax(axis=1)]

    def fits(faulty: Judgement) -> bool:
        if faulty.floor.shape[1] != len(order):
            return False
        moved = replace(faulty.exact, values=faulty.exact.values[:, order])
        return replace(faulty, floor=np.maximum(faulty.floor, faulty.floor[:, order])).scores_of(moved).excess < 1

    if len(moved := np.flatnonzero(order != np.arange(len(order)))) and len(set(order)) == len(order):
        words = (
            f"{len(moved)} channels of {screen.simulator.sites[screen.stage.site or ''][1].name} have changed places"
        )
        yield Estimate(
            "layout", words, (screen.stage.layer,), fits, f"Channel {moved[0]} holds the model's {order[moved[0]]}."
        )
