"""Drafters that propose only some tokens. The logits of those are judged as any others, and the choice of them here."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxref.diagnosis.engine.simulator import Simulator, Stage, Trial
from jaxref.diagnosis.precisions import Profile
from jaxref.errors import InputError
from jaxref.layers.drafting import Clusters, DraftEnds
from jaxref.running.drafting import DraftExecutor

MASKED = -1e4  # engines mask with -inf, or with a number below this
SAMPLES, REACH = 8, 12.0  # noisy runs, and times their error: rounding cannot exchange two clusters this far apart


class WrongTokens(NamedTuple):
    row: int  # among those that were given
    sentence: str


def of_own_tokens(ends: DraftEnds, logits: np.ndarray) -> tuple[np.ndarray, WrongTokens | None]:
    """In the columns of the drafter's own head, with -inf for what was not proposed."""
    if ends.clusters and logits.shape[1] == ends.vocab:
        least = logits.min(axis=1, keepdims=True)
        shares_it = (logits == least).sum(axis=1, keepdims=True) >= ends.vocab // ends.clusters.count
        return np.where(shares_it & (logits == least), -np.inf, logits).astype(logits.dtype), None
    if ends.tokens is None or logits.shape[1] == ends.vocab != ends.table[0]:
        return logits, None
    if logits.shape[1] != ends.table[0]:
        sizes = f"{ends.table[0]}, or the {ends.vocab} of the drafter's own vocabulary"
        raise InputError(f"draft_logits has {logits.shape[1]} entries a row, and should have {sizes}")
    ids, wide = ends.tokens.routes, logits.astype(np.float32)
    if not (outside := np.argwhere(np.delete(wide, ids, axis=1) > MASKED)).size:
        return logits[:, ids], None
    token = np.delete(np.arange(ends.table[0]), ids)[outside[0, 1]]
    words = f"The draft has a logit for token {token}, which this drafter cannot propose."
    return logits[:, ids], WrongTokens(int(outside[0, 0]), f"{words} Its token j is the target's j + d2t[j].")


def wrong_clusters(
    executor: DraftExecutor, simulator: Simulator, profile: Profile, stage: Stage, proposed: np.ndarray
) -> WrongTokens | None:
    """`proposed` marks the engine's tokens in the last rows of `stage`."""
    clusters = executor.drafter.ends.clusters
    assert isinstance(clusters, Clusters)
    by_cluster = proposed[:, np.argsort(clusters.of_token.routes)].reshape(len(proposed), clusters.count, -1)
    kept, rows = by_cluster.any(axis=2), slice(stage.first_position, len(stage.tokens))
    if (broken := (kept != by_cluster.all(axis=2)).any(axis=1) | (kept.sum(axis=1) != clusters.chosen)).any():
        return WrongTokens(
            int(broken.argmax()), f"The draft's tokens are not those of {clusters.chosen} whole clusters."
        )
    trials = [Trial(), *(replace(Trial(), profile=profile, seed=1 + run) for run in range(SAMPLES))]
    exact, *noisy = (
        np.asarray(executor.cluster_scores(simulator.start(stage, each).finished))[0, rows] for each in trials
    )
    floor = np.sqrt(np.mean((np.array(noisy) - exact) ** 2, axis=(0, 2)))
    lead = np.where(kept, -np.inf, exact).max(axis=1) - np.where(kept, exact, np.inf).min(axis=1)
    if not (wrong := lead > REACH * floor).any():
        return None
    return WrongTokens(
        int(wrong.argmax()), "The draft leaves out a cluster of tokens that scores above one that it has."
    )
