"""The choice of a token, against a sort of the vocabulary."""

import jax
import numpy as np
import pytest

from jaxref.generation import choosing
from jaxref.generation.choosing import Chooser

pytestmark = pytest.mark.usefixtures("x64")


def seeds_of(rows):
    return np.column_stack([np.zeros((rows, 2)), np.arange(rows)]).astype(np.uint32)


def chosen(chooser, logits):
    return jax.jit(Chooser.choose)(chooser, logits, seeds_of(len(logits)), np.zeros(len(logits), np.int32), None)


def test_samples_follow_the_tempered_and_truncated_softmax():
    logits = np.tile(2 * np.log([0.1, 0.4, 0.2, 0.3]), (4000, 1))
    for chooser, shares in [(Chooser.of(2.0, 3), [0, 4, 2, 3]), (Chooser.of(2.0, None, 0.6), [0, 4, 0, 3])]:
        found = np.bincount(chosen(chooser, logits).token) / 4000
        np.testing.assert_allclose(found, np.divide(shares, sum(shares)), atol=0.03)
        assert ((found == 0) == np.equal(shares, 0)).all()


@pytest.mark.parametrize(("top_k", "top_p"), [(3, 1), (None, 0.3), (5, 0.7), (200, 0.9), (1, 1), (None, 1e-300)])
def test_the_two_best_are_those_of_a_sort_even_among_ties(top_k, top_p):
    logits = np.round(np.random.default_rng(0).normal(size=(64, 1000)))
    scores = logits + 1.5 * np.asarray(choosing._gumbel(seeds_of(64), np.zeros(64, np.int32), 1000, logits.dtype))
    found = jax.device_get(chosen(Chooser.of(1.5, top_k, top_p).replace(margins=True), logits))
    for row, own in enumerate(logits):
        order = np.argsort(-own, kind="stable")[:top_k]
        weights = np.exp(own[order] / 1.5)
        allowed = order[: 1 + (weights.cumsum()[:-1] < top_p * weights.sum()).sum()]
        first, second = [*allowed[np.argsort(-scores[row, allowed])], -1][:2]
        assert (found.token[row], found.runner_up[row]) == (first, second)
        assert found.margin[row] == pytest.approx(scores[row, first] - scores[row, second] if second >= 0 else np.inf)
        assert found.log_prob[row] == pytest.approx(own[first] - np.log(np.exp(own).sum()))
