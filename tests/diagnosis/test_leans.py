"""Faults that are smaller than rounding, or that only logits show. The engine rounds what each matrix gives."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxref
from jaxref.diagnosis.dumps.values import Values
from jaxref.diagnosis.engine.nudges import Nudges
from jaxref.diagnosis.engine.simulator import Simulator, Stage, Trial
from jaxref.diagnosis.engine.slopes import slopes
from jaxref.running.executor import Executor
from tests.cases import checkpoint, flowing, random_tokens
from tests.diagnosis.engines import top_entries, with_part, with_weight, without_layers
from tests.tiny import model_of

TOKENS = random_tokens(128, seed=3)
ROUNDED = ("*.operand", "*.product", "*.out", "*.middle", "*.query", "*.key")
VIEWS = {"logits": without_layers, "top": lambda dump: top_entries(dump, 20), "layers": lambda dump: dump}


def to_bfloat16(values):
    return lax.reduce_precision(values, 8, 7)


@functools.partial(jax.jit, static_argnums=1)
def run(model, capture=None):
    state = jaxref.init_state(model.spec, capacity=len(TOKENS), dtype=np.float32)
    hooks = dict.fromkeys(ROUNDED, to_bfloat16)
    return jaxref.forward(model, state, TOKENS[None], hooks=hooks, residuals=True, capture=capture)


def dump_of(model):
    out = run(model.widen(dtype=np.float32))
    return {"tokens": TOKENS, "logits": np.asarray(out.logits[0]), "layers": np.asarray(out.residuals)[:, 0]}


def scaled(model, label, factor):
    return with_weight(model, label, lambda weight: weight * factor)


def checked(model, dump):
    return jaxref.check(model, **dump, precision="bf16", cause=False)


@pytest.mark.parametrize("view", VIEWS)
def test_a_wrong_scale_that_passes_by_its_size_is_found_and_placed(llama, view):
    sound, report = (checked(llama, VIEWS[view](dump_of(scaled(llama, "1.query", each)))) for each in (1, 1.02))
    assert (sound.verdict, sound.likely_site) == ("rounding", None)
    assert 0.2 <= sound.smallest_lean < 0.5
    assert "a wrong scale or setting" in flowing(sound)
    assert not any(stage.faulty for stage in report.stages)
    assert (report.verdict, report.likely_site) == ("fault", "1.mixer.query")
    assert report.first_layer == (1 if view == "layers" else None)
    assert abs(report.likely_factor - 1.02) < 4 * report.likely_factor_error < 0.01
    assert "the value at 1.mixer.query" in flowing(report)


@pytest.mark.thorough
def test_a_wrong_scale_between_two_given_sites_is_found(llama):
    def report_on(factor):
        sites = run(scaled(llama, "1.query", factor).widen(dtype=np.float32), ("*.mixer.in", "*.mixer.out")).captured
        return checked(llama, {"tokens": TOKENS, "sites": sites})

    report = report_on(1.01)
    assert not any(stage.faulty for stage in report.stages)
    assert (report.verdict, report.first_site, report.likely_site) == ("fault", "1.mixer.out", "1.mixer.query")
    assert report_on(1).verdict == "rounding"


def one_head(weight):
    return weight * np.repeat([1, 1, 0.5, 1], len(weight) // 4)[:, None].astype(np.float32)


LARGE = {
    "0.ffn.out": (lambda model: scaled(model, "0.down", 0.7), 0.7, "the value at"),
    "1.mixer.query": (lambda model: with_weight(model, "1.query", one_head), 0.5, "head 2 of"),
    "*.ffn.out": (lambda model: scaled(scaled(model, "0.down", 1.2), "1.down", 1.2), 1.2, "the value at"),
    "1.mixer.angle": (
        lambda model: with_part(
            model, 1, "mixer", rope=replace(rope := model.spec.blocks[1].mixer.rope, base=1.3 * rope.base)
        ),
        1.3,
        "rope's base at",
    ),
}


@pytest.mark.parametrize("site", [*list(LARGE)[:3], pytest.param("1.mixer.angle", marks=pytest.mark.thorough)])
def test_logits_alone_place_a_large_fault(llama, site):
    plant, factor, words = LARGE[site]
    report = checked(llama, without_layers(dump_of(plant(llama))))
    assert (report.verdict, report.first_layer, report.likely_site) == ("fault", None, site)
    assert report.likely_factor == pytest.approx(factor, abs=0.02)
    assert f"{words} {site}" in report.likely_fault


@pytest.mark.thorough
@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_factor_that_is_out_of_proportion_to_its_effect_is_within_its_error(llama, factor):
    rope = llama.spec.blocks[1].mixer.rope
    report = checked(llama, dump_of(with_part(llama, 1, "mixer", rope=replace(rope, base=factor * rope.base))))
    assert report.likely_site == "1.mixer.angle"
    assert abs(report.likely_factor - factor) < 4 * report.likely_factor_error < 0.1 * factor


def test_an_error_that_points_nowhere_gets_no_site(llama):
    dump = without_layers(dump_of(llama))
    report = checked(
        llama, dump | {"logits": dump["logits"] + np.random.default_rng(0).normal(size=dump["logits"].shape)}
    )
    assert (report.verdict, report.likely_site, report.likely_fault) == ("fault", None, None)


def test_a_constant_that_is_rounded_to_the_engines_type_is_no_fault(llama):
    def verdict(factor):
        dump = dump_of(llama)
        return checked(llama, dump | {"logits": dump["logits"] * np.float32(factor)}).verdict

    assert (verdict(1 + 2**-8), verdict(1 + 2**-7)) == ("rounding", "fault")


@pytest.mark.thorough
def test_weights_that_the_engine_rounds_hide_no_fault_and_make_none(llama, tmp_path):
    random, weights = np.random.default_rng(0), llama.parameters(dtype=np.float32)
    wide = {label: each * random.uniform(0.99, 1.01, each.shape).astype(np.float32) for label, each in weights.items()}
    jaxref.save(llama.with_parameters(wide), tmp_path / "wide")
    model = jaxref.load(tmp_path / "wide")
    engine = model.with_parameters(
        {label: each.astype(jnp.bfloat16).astype(np.float32) for label, each in wide.items()}
    )
    sound, report = (checked(model, without_layers(dump_of(scaled(engine, "1.query", each)))) for each in (1, 1.03))
    assert (sound.verdict, report.verdict, report.likely_site) == ("rounding", "fault", "1.mixer.query")


@pytest.mark.thorough
def test_a_streamed_model_finds_the_same(llama):
    dump = without_layers(dump_of(scaled(llama, "1.query", 1.02)))
    report, expected = (
        checked(each, dump) for each in (jaxref.Reference.load(checkpoint("llama")).with_cache_budget(0), llama)
    )
    assert (report.verdict, report.likely_site) == ("fault", "1.mixer.query")
    assert report.likely_factor == pytest.approx(expected.likely_factor, abs=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gemma2", "qwen3_5", "gpt_oss", "qwen4_exp"])
def test_the_backward_pass_gives_each_knobs_effect(name):
    spec, tokens = (model := model_of(name)).spec, TOKENS[:16]
    probe = np.random.default_rng(0).normal(size=(len(tokens), spec.vocab)).astype(np.float32)
    stage = Stage(tokens, range(spec.layers), "logits", Values(probe))
    with jax.enable_x64(True):
        simulator = Simulator(Executor(model), len(tokens))
        found = {}
        for place, knob, terms in slopes(simulator, stage, Trial(), {None: (stage, probe[None])}, ()):
            found[place, knob] = found.get((place, knob), 0) + terms[0].sum(axis=0)
        still = {place: Nudges.none(spec, place, len(tokens)) for place in simulator.sound}

        def projection(place, knob, change):
            hooks = {at: (own.turned(knob, change, member) if at == place else own,) for at, own in still.items()}
            return np.vdot(probe, simulator.run(stage, Trial(hooks=hooks)).values)

        for (place, knob), by_member in found.items():
            if place in (0, spec.layers - 1, None) and not knob.name.startswith("inputs_"):
                member = knob.members - 1 or None
                slope = (projection(place, knob, 1e-7) - projection(place, knob, -1e-7)) / 2e-7
                assert by_member[-1] == pytest.approx(slope, rel=1e-3, abs=2e-3), (place, knob)
