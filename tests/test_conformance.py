"""Every case against values that jaxref had no part in."""

import jax
import numpy as np
import pytest

import jaxref
from tests.cases import assert_close, cases_of, expected_of, for_each

pytestmark = pytest.mark.optimised

CASES = cases_of("conformance")


def assert_states(reference, case, expected):
    """Only safetensors keep the expected order of heads."""
    for key in expected if case["format"] == "hf" else ():
        kind, _, layer = key.partition("/")
        if kind == "memory":
            assert_close(reference.memory(int(layer)), expected[key].swapaxes(1, 2), case["tolerance"])
        if kind == "conv":
            assert_close(reference.conv(int(layer)), expected[key][:, 1:].T, case["tolerance"])


@for_each(CASES, usual=("llama", "llama_q8_0", "qwen3_5", "qwen3_moe"))
def test_case_meets_its_tolerance_whole_and_a_token_at_a_time(case):
    expected, tolerance = expected_of(case), case["tolerance"]
    tokens, positions = expected["tokens"], expected.get("positions", slice(None))

    whole = jaxref.Reference.load(case["checkpoint"])
    assert_close(whole.step_every(tokens)[positions], expected["logits"], tolerance)
    assert_states(whole, case, expected)

    singly = whole.with_context(len(tokens))
    assert_close(np.stack([singly.step(token) for token in tokens])[positions], expected["logits"], tolerance)
    assert_states(singly, case, expected)

    if "residuals" in expected:
        with jax.enable_x64(True):
            model = jaxref.load(case["checkpoint"])
            out = jaxref.forward(model, jaxref.init_state(model.spec, 1, 512), tokens[None], residuals=True)
        assert_close(np.asarray(out.residuals)[:, 0, positions], expected["residuals"], tolerance)
        assert_close(np.asarray(out.logits)[0, positions], expected["logits"], tolerance)

    if (other := case["checkpoint"] / "config.other.json").exists():
        assert_close(jaxref.Reference.load(other).step_every(tokens)[positions], expected["logits"], tolerance)


@for_each([case for case in CASES if "gradients" in case["features"]])
def test_gradients_match(case):
    expected, model = expected_of(case), jaxref.load(case["checkpoint"])
    gradients = jaxref.grads(model, expected["tokens"])
    names = [key.removeprefix("grad/") for key in expected if key.startswith("grad/")]
    assert names
    for name in names:
        assert gradients[name].dtype == np.float64
        assert_close(gradients[name], expected[f"grad/{name}"], 1e-9 * np.abs(expected[f"grad/{name}"]).max())
    with jax.enable_x64(True):
        assert_close(jaxref.loss(model, expected["tokens"]), expected["loss"], 1e-12)
