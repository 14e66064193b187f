"""Every family against logits that transformers computed in true float64, on whichever device JAX uses.

This needs only the files of tests/data/families, which `python -m tests.peers.record_logits` writes.
"""

import jax
import numpy as np
import pytest

import jaxref
from jaxref.architectures.registry import FAMILIES
from tests.cases import DATA, assert_close

# An accelerator's fusions can lose digits, so they must be made. On a CPU, the conformance cases try the optimiser.
pytestmark = [] if jax.default_backend() == "cpu" else [pytest.mark.optimised]

STORED = sorted(path.parent.name for path in (DATA / "families").glob("*/expected.npz"))
TOLERANCE = 1e-10


def test_every_family_has_stored_logits():
    assert sorted(FAMILIES) == STORED, "run `python -m tests.peers.record_logits`"


@pytest.mark.parametrize("family", STORED)
def test_logits_are_transformers_whole_and_a_token_at_a_time(family):
    folder = DATA / "families" / family
    with np.load(folder / "expected.npz") as expected:
        tokens, logits = expected["tokens"], expected["logits"]
    reference = jaxref.Reference.load(folder).with_context(len(tokens))
    assert reference.spec.family == family
    assert_close(reference.step_every(tokens), logits, TOLERANCE)
    reference.reset()
    assert_close(np.stack([reference.step(token) for token in tokens]), logits, TOLERANCE)
