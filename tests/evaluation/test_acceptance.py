"""`eval --draft`, against rates that are worked out from the stored draft logits."""

import numpy as np
import pytest
from scipy.special import softmax

import jaxref
from tests.evaluation.tiny import result
from tests.test_drafting import STORED, TOKENS, drafter_in, expected


@pytest.mark.parametrize("name", ["qwen3_5", "eagle3"])
def test_the_rates_are_those_of_the_stored_logits(name, tmp_path):
    np.save(ids := tmp_path / "ids.npy", TOKENS)
    drafter = drafter_in(STORED / name)
    found = result(
        "eval", STORED / name, ids, "--no-bos", *(["--draft"] if drafter is True else ["--drafter", drafter])
    )
    logits = jaxref.Reference.load(STORED / name).step_every(TOKENS)
    p, q = softmax(logits[1:-1], axis=1), softmax(expected(name)[:-1], axis=1)
    assert (found["tokens"], found["drafted"]) == (15, 14)
    assert found["nll"] == pytest.approx(-np.log(softmax(logits, axis=1)[range(15), TOKENS[1:]]).mean(), abs=1e-10)
    assert found["acceptance_greedy"] == pytest.approx((p.argmax(axis=1) == q.argmax(axis=1)).mean())
    assert found["acceptance_sampled"] == pytest.approx(np.minimum(p, q).sum(axis=1).mean(), abs=1e-10)
    assert found["acceptance_mixed"] == pytest.approx(p[range(14), q.argmax(axis=1)].mean(), abs=1e-10)
