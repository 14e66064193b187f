"""Bugs that come together, or that last for a stretch, or that leave some value unknown."""

import jax
import numpy as np
import pytest

import jaxref
from tests.cases import checkpoint
from tests.diagnosis.engines import TOKENS, float32_dump, top_entries, with_part, with_weight
from tests.tiny import model_of


def faults_of(report):
    return [(each.site, each.position, each.cause) for each in report.faults]


def state_after(model, tokens):
    return jaxref.forward(model, jaxref.init_state(model.spec, capacity=64, dtype=np.float32), [tokens]).state


def test_each_layer_has_its_own_factor_and_one_wrong_value(llama):
    dump = float32_dump(with_weight(with_weight(llama, "0.gate", lambda w: w / 2), "1.gate", lambda w: 0.75 * w))
    report = jaxref.check(llama, **dump, precision="f32")
    first, second = report.faults
    assert report.cause == first.cause == second.cause == "scale" and report.explanation == first.explanation
    assert "0.5 times the model's, in layer 0" in first.explanation and "0.75 times" in second.explanation
    assert first.actual == dump["layers"][0, first.position, first.channel] != first.expected
    assert first.expected == pytest.approx(float32_dump(llama)["layers"][0, first.position, first.channel], 1e-4)
    assert "1.out: at position 0, channel" in str(report)


def test_the_sites_are_listed_without_a_search(llama):
    report = jaxref.check(llama, **float32_dump(with_weight(llama, "1.up", lambda w: -w)), precision="f32", cause=False)
    assert faults_of(report) == [("1.out", 0, None)]


def test_a_later_layer_has_the_first_bug_and_one_more(llama):
    engine = with_weight(with_weight(llama, "0.gate", lambda w: w / 2), "1.gate", lambda w: w / 2)
    report = jaxref.check(llama, **float32_dump(with_part(engine, 1, "mixer", window=20)), precision="f32")
    assert faults_of(report) == [("0.out", 0, "scale"), ("1.out", 0, "scale"), ("1.out", 20, "window")]


@pytest.mark.thorough
def test_a_second_bug_begins_at_a_later_position(llama):
    engine = with_part(with_weight(llama, "1.gate", lambda w: 1.01 * w), 1, "mixer", window=20)
    report = jaxref.check(llama, **float32_dump(engine), precision="f32")
    assert faults_of(report) == [("1.out", 0, "scale"), ("1.out", 20, "window")]


def test_a_bug_that_ends(llama, clean):
    logits = np.where(np.arange(len(TOKENS))[:, None] < 17, 2 * clean["logits"], clean["logits"])
    report = jaxref.check(llama, TOKENS, logits, clean["layers"], precision="f32")
    assert faults_of(report) == [("logits", 0, "scale")] and "before position 17" in report.explanation


def test_what_has_no_cause_says_what_to_dump_and_hides_no_later_one(llama):
    engine = with_weight(with_weight(llama, "0.down", lambda w: w.at[3, 4].set(0)), "1.gate", lambda w: 2 * w)
    report = jaxref.check(llama, **float32_dump(engine), precision="f32")
    assert [each.cause for each in report.faults] == [None, "scale"] and report.cause is None
    assert "Next, dump 0.mixer.in, 0.mixer.out, 0.ffn.in, 0.ffn.out as `sites`" in report.explanation


def test_gate_and_up_that_are_interleaved(llama):
    weights = llama.parameters(dtype=np.float32)
    fused = np.concatenate([weights["1.gate"], weights["1.up"]])
    dump = float32_dump(llama.with_parameters({"1.gate": fused[::2], "1.up": fused[1::2]}))
    report = jaxref.check(llama, **dump, precision="f32")
    assert report.cause == "layout" and "gate and up are read as if interleaved" in report.explanation


@pytest.mark.thorough
def test_any_order_of_the_channels_of_a_given_site(llama):
    engine = with_weight(llama, "1.up", lambda w: w[np.r_[:3, 9, 4:9, 3, 10 : len(w)]])
    state = jaxref.init_state(llama.spec, dtype=np.float32)
    sites = jaxref.forward(engine, state, [TOKENS], capture=["0.out", "1.ffn.up.product"]).captured
    report = jaxref.check(llama, TOKENS, sites=sites, precision="f32")
    assert report.cause == "layout" and "Channel 3 holds the model's 9" in report.explanation


@pytest.mark.thorough
def test_a_recurrent_state_of_another_request():
    model = model_of("qwen3_5")
    other = state_after(model, TOKENS[::-1])
    dump = float32_dump(model, cut=8, at_cut=lambda own: own.replace(blocks=(other.blocks[0], *own.blocks[1:])))
    assert faults_of(jaxref.check(model, **dump, precision="f32")) == [("0.out", 8, "foreign_state")]


@pytest.mark.thorough
def test_a_prefix_that_other_weights_made(llama):
    random = np.random.default_rng(0)

    def disturbed(state):
        return state.replace(
            blocks=jax.tree.map(lambda x: x * random.uniform(0.8, 1.2, x.shape).astype(x.dtype), state.blocks)
        )

    report = jaxref.check(llama, **float32_dump(llama, cut=10, at_cut=disturbed), precision="f32")
    assert report.cause == "cache_rows" and "kept out of the fit" in report.explanation


@pytest.mark.thorough
def test_one_value_at_each_position_shows_no_rounding(llama):
    logits = jaxref.Reference.load(checkpoint("llama")).with_kv_storage("fp8").step_every(TOKENS).astype(np.float32)
    causes = [
        jaxref.check(llama, **top_entries({"tokens": TOKENS, "logits": logits}, k), precision="f32").cause
        for k in (20, 1)
    ]
    assert causes == ["precision", None]
