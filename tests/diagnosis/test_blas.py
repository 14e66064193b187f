"""Under llama.cpp's precision, the floor is chosen by what the engine rounded, and not by the size of its error."""

import numpy as np
import pytest

import jaxref
from tests.diagnosis.engines import arrays_of, kept


@pytest.fixture(scope="module")
def engine():
    """A real run that rounded its activations, and one without that, as through BLAS."""
    case = kept("d010")
    model, dump = jaxref.load(case["checkpoint"]), arrays_of(case)
    tokens = dump["tokens"][:64]
    batched = jaxref.Reference.load(case["checkpoint"]).with_kv_storage("f16").step_every(tokens)

    def judged(logits):
        report = jaxref.check(model, tokens, logits.astype(np.float32), precision="llama.cpp", cause=False)
        return report.verdict, report.judged_as

    return judged, batched, dump["logits"][:64]


@pytest.mark.parametrize("size", [0.01, 0.02, -0.02, 0.04, -0.04])
def test_a_fault_as_large_as_the_rounding_does_not_pass_for_it(engine, size):
    judged, batched, decoded = engine
    jolts = batched.std() * np.random.default_rng(0).normal(size=batched.shape)
    assert judged(batched * (1 + size))[0] == "fault"
    assert judged(np.concatenate([(batched + size * jolts)[:40], decoded[40:]]))[0] == "fault"


@pytest.mark.parametrize("rows", [0, 32, 63, 64])
def test_a_batch_may_be_followed_by_any_number_of_decoded_rows(engine, rows):
    judged, batched, decoded = engine
    arithmetic = "llama.cpp through BLAS" if rows else "llama.cpp"
    assert judged(np.concatenate([batched[:rows], decoded[rows:]])) == ("rounding", arithmetic)
