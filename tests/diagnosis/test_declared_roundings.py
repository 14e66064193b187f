"""The floor of a declared rounding covers the engines that users would declare it for."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxref
from tests.diagnosis.engines import TOKENS, with_weight
from tests.tiny import model_of

pytestmark = pytest.mark.usefixtures("x64")


def verdict(engine, modes, **declared):
    state = jaxref.init_state(engine.spec, capacity=len(TOKENS))
    logits = jaxref.forward(engine, state, [TOKENS], arithmetic=jaxref.Arithmetic(**modes)).logits
    return jaxref.check(model_of("llama"), TOKENS, logits, precision="f32", cause=False, **declared)


def test_an_fp8_cache_may_have_any_scale():
    for kv in ("fp8", "fp8:0.7", "fp8_token"):
        assert verdict(model_of("llama"), {"kv": kv}, kv="fp8").worst_position_over_floor < 2.5
    assert verdict(model_of("llama"), {"kv": "int3_token"}, kv="fp8").verdict == "fault"


def test_an_fp8_cache_that_truncates_is_a_fault_though_its_error_is_within_the_floor():
    def cut_short(value, *_):
        fraction, exponent = jnp.frexp(value)
        return jnp.ldexp(jnp.trunc(fraction * 16) / 16, exponent)

    model, hooks = model_of("llama"), {"*.mixer.key": cut_short, "*.mixer.value": cut_short}
    logits = jaxref.forward(model, jaxref.init_state(model.spec, capacity=48), [TOKENS], hooks=hooks).logits
    report = jaxref.check(model, TOKENS[:20], logits[0, :20], precision="bf16", kv="fp8")
    assert (report.verdict, report.mismatch, report.cause) == ("fault", "cache_truncation", "precision")


@pytest.mark.thorough
def test_an_engine_with_fp8_products_may_round_the_weights_too():
    engine = model_of("llama")
    for label, weight in engine.parameters().items():
        if label[0].isdigit() and weight.ndim == 2:
            engine = with_weight(engine, label, lambda w: np.float32(np.array(64 * w, ml_dtypes.float8_e4m3fn)) / 64)
    report = verdict(engine, {"activations": "fp8_tensor"}, activations="fp8")
    assert report.verdict == "rounding" and 0.6 < report.error_over_floor < 1.15
