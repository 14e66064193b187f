"""Rounding or a fault, and where."""

import math

import numpy as np
import pytest

import jaxref
from jaxref.diagnosis.dumps.dump import as_dump
from jaxref.diagnosis.forward.check import ForwardCheck
from jaxref.running.executor import Executor
from tests.cases import checkpoint
from tests.diagnosis.engines import TOKENS, arrays_of, float32_dump, kept, labelled, with_weight, without_layers
from tests.tiny import model_of

DECIDED = [case for case in labelled() if not case["fault"] or case["effect"] >= 1.5 * case["noise"]]


@pytest.mark.parametrize("case", DECIDED, ids=lambda case: case["dump"].stem)
def test_real_engines_are_judged_as_labelled(case):
    report = jaxref.check(jaxref.load(case["checkpoint"]), **arrays_of(case), precision=case["precision"], cause=False)
    assert report.verdict == ("fault" if case["fault"] else "rounding")
    assert report.first_layer == (case["first_layer"] if report.has_layers else None)


@pytest.mark.parametrize(("form", "budget"), [(dict, "1GiB"), (without_layers, "1GiB"), (dict, 100_000)])
def test_a_near_call_taken_the_other_way_is_named_and_is_no_fault(form, budget):
    case = kept("d026")
    dump = form(arrays_of(case))
    report = jaxref.check(jaxref.Reference.load(case["checkpoint"]).with_cache_budget(budget), **dump, precision="bf16")
    (call,) = report.routing_calls
    assert report.verdict == "rounding" and 0 < call.margin < 0.01 and call.taken != call.expected

    reference = jaxref.Reference.load(case["checkpoint"])
    before = np.abs(reference.step_every(dump["tokens"]) - dump["logits"])[call.position].max()
    reference.reset()
    reference.flip(jaxref.RoutingCall(call.layer, call.position))
    assert np.abs(reference.step_every(dump["tokens"]) - dump["logits"])[call.position].max() < before / 5


def test_the_same_input_gives_the_same_report_from_a_model_or_a_streamed_reference(llama, clean):
    reference = jaxref.Reference.load(checkpoint("llama")).with_cache_budget(100_000)
    first, again, streamed = (jaxref.check(model, **clean, precision="f32") for model in (llama, llama, reference))
    assert first == again and first.verdict == streamed.verdict == "rounding" and reference.position == 0
    assert streamed.error_over_floor == pytest.approx(first.error_over_floor, rel=0.1)


@pytest.mark.parametrize("layers", [True, False])
def test_a_pass_costs_at_most_twelve_passes_and_placing_a_fault_as_many_more(llama, layers):
    def cost(factor, verdict):
        dump = float32_dump(with_weight(llama, "1.down", lambda weight: weight * factor))
        dump, shares = as_dump(llama.spec, **(dump if layers else without_layers(dump))), []
        check = ForwardCheck(Executor(llama), dump, "f32", jaxref.Arithmetic(), None)
        assert check.verdict(shares.append).verdict == verdict
        return round(math.fsum(shares))

    assert 9 <= cost(1, "rounding") <= 12 + 2 * layers  # to tell whether the last is after the final norm
    assert 12 < cost(1.01, "fault") <= 24


def test_one_wrong_position_or_channel_is_found_and_placed(llama, clean):
    wrong_row, wrong_column = clean["logits"].copy(), clean["logits"].copy()
    wrong_row[17] *= 1.0001
    wrong_column[:, 5] += 1e-4
    report = jaxref.check(llama, TOKENS, wrong_row, clean["layers"], precision="f32")
    assert (report.verdict, report.first_position, report.first_layer, report.cause) == ("fault", 17, None, None)
    assert jaxref.check(llama, TOKENS, wrong_column, precision="f32", cause=False).verdict == "fault"


def test_the_smallest_fault_is_about_the_smallest_that_shows(llama, clean):
    size = jaxref.check(llama, **without_layers(clean), precision="f32").smallest_fault
    pattern = np.random.default_rng(0).normal(size=clean["logits"].shape)
    reports = [
        jaxref.check(llama, TOKENS, clean["logits"] + factor * size * pattern, precision="f32", cause=False)
        for factor in (0.5, 1.3)
    ]
    assert [report.verdict for report in reports] == ["rounding", "fault"]


@pytest.mark.parametrize("declared", [{"kv": "q8_0"}, {"activations": "int8"}])
def test_a_further_rounding_is_a_fault_until_it_is_declared(declared):
    plain = jaxref.Reference.load(checkpoint("llama_q8_0"))
    engine = plain.with_kv_storage(declared.get("kv", "exact")).with_activations(declared.get("activations", "exact"))
    logits = engine.step_every(TOKENS).astype(np.float32)
    assert jaxref.check(plain, TOKENS, logits, precision="f32", cause=False).verdict == "fault"
    assert jaxref.check(plain, TOKENS, logits, precision="f32", **declared).verdict == "rounding"
    assert jaxref.check(engine, TOKENS, logits, precision="f32").verdict == "rounding"


def test_llama_cpp_far_below_its_floor_is_judged_as_blas():
    model, dump = model_of("llama_q8_0"), arrays_of(kept("d010"))
    tokens, decoded = dump["tokens"], dump["logits"]
    exact = jaxref.Reference.load(checkpoint("llama_q8_0")).step_every(tokens)

    def judged(logits):
        report = jaxref.check(model, tokens, logits, precision="llama.cpp", cause=False)
        return report.verdict, report.judged_as

    assert judged(decoded) == ("rounding", "llama.cpp")
    assert judged(np.concatenate([exact[:60], decoded[60:]])) == ("rounding", "llama.cpp through BLAS")
    assert judged(exact * 1.008) == ("fault", "llama.cpp through BLAS")


def test_assert_matches_fails_with_the_report(llama, clean):
    assert jaxref.testing.assert_matches(llama, **clean, precision="f32").verdict == "rounding"
    with pytest.raises(AssertionError, match=r"fault in layer 1, from position 0"):
        dump = float32_dump(with_weight(llama, "1.down", lambda weight: weight * 1.01))
        jaxref.testing.assert_matches(llama, **dump, precision="f32", cause=False)


@pytest.mark.thorough
def test_an_indexer_may_break_its_ties_and_near_ties_the_other_way():
    model = model_of("qwen4_exp")
    state = jaxref.init_state(model.spec, capacity=64, dtype=np.float32)
    to_later_keys = {"*.index_scores": lambda x: x + 1e-7 * x.max() / 64 * np.arange(x.shape[-1], dtype=np.float32)}
    own, other = (jaxref.forward(model, state, TOKENS[None], hooks=hooks).logits for hooks in ({}, to_later_keys))
    assert np.abs(other - own).max() > 1e-2
    assert jaxref.check(model, TOKENS, other, precision="f32", cause=False).verdict == "rounding"
    assert jaxref.check(model, TOKENS, 1.001 * other, precision="f32", cause=False).verdict == "fault"
