"""Looks for a lean in all the rollouts together. Each position gives one number, so it takes many to show one."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxref.diagnosis.dumps.values import Values
from jaxref.diagnosis.floors.judgement import Standard
from jaxref.diagnosis.leaning.errors import Batch, EvenErrors, View
from jaxref.diagnosis.leaning.search import Leaning, leaning_of
from jaxref.diagnosis.pooling.evidence import Fit
from jaxref.diagnosis.pooling.rollouts import PLAIN, Rollout
from jaxref.diagnosis.pooling.side_by_side import stages_of


def leaning_in_rollouts(standard: Standard, rollouts: Sequence[Rollout], fit: Fit, *, cut: bool) -> Leaning:
    temperature, batches = (rollouts[0].dump.sampling or PLAIN).temperature, []
    sequences, positions = zip(*((each.tokens, each.positions) for each in fit.evidence), strict=True)
    for numbers, stage in stages_of(standard.simulator, sequences, positions):
        own = [rollouts[number] for number in numbers]
        figures = [(each.chosen, *each.departures(cut=cut)[::2], _hardly_cut(each, cut=cut)) for each in own]
        chosen, error, floor, known = (np.concatenate(each)[:, None] for each in zip(*figures, strict=True))
        output = Values(error, normalised=True, known=known, columns=chosen, temperature=temperature)
        if known.any():
            stage = replace(stage, output=output)
            batches.append(Batch(stage, standard.trial, [View(stage, error, floor)]))
    if not batches:
        return Leaning(None, math.inf)
    return leaning_of(EvenErrors(standard.simulator, batches, {None: fit.over_floor}), standard, faulty=fit.faulty)


def _hardly_cut(rollout: Rollout, *, cut: bool) -> np.ndarray:
    """A knob's effect is taken before top-k and top-p, so it holds only where those change little in an error."""
    after, before = (rollout.departures(cut=each)[1] for each in (cut, False))
    return np.linalg.norm(after - before, axis=1) < np.linalg.norm(before, axis=1) / 2
