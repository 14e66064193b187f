"""Each cause is named for its own fault, and none for a fault that has no name."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxref
from jaxref.layers.rope import Rope
from jaxref.spec import LinearScaling
from tests.cases import checkpoint
from tests.diagnosis.engines import (
    TOKENS,
    arrays_of,
    float32_dump,
    kept,
    top_entries,
    with_part,
    with_weight,
    without_layers,
)
from tests.tiny import model_of


def with_rope(model, **changes):
    return with_part(model, 1, "mixer", rope=replace(model.spec.blocks[1].mixer.rope, **changes))


def with_swapped(model, one, other):
    weights = model.parameters(dtype=np.float32)
    return model.with_parameters({one: weights[other], other: weights[one]})


def first_two_swapped(stack):
    return stack[np.r_[1, 0, 2 : len(stack)]]


def with_hooks(model, hooks):
    out = jaxref.forward(model, jaxref.init_state(model.spec, capacity=64, dtype=np.float32), [TOKENS], hooks=hooks)
    return {"tokens": TOKENS, "logits": out.logits}


FAULTS = [
    ("llama", "rope_base", "12345 instead", lambda model: with_rope(model, base=12345.0)),
    ("llama", "rope_pairing", "neighbours instead", lambda model: with_rope(model, pairing="neighbours")),
    ("llama", "norm_epsilon", "0.0003 instead", lambda model: with_part(model, 1, "norm", epsilon=3e-4)),
    ("llama", "norm_offset", "ffn norm has a 1", lambda model: with_weight(model, "1.ffn_norm", lambda w: w + 1)),
    ("llama", "window", "20 keys instead", lambda model: with_part(model, 1, "mixer", window=20)),
    ("llama", "head_grouping", "tiled instead", lambda model: with_part(model, 1, "mixer", head_order="tiled")),
    ("llama", "activation", "tanh GELU", lambda model: with_part(model, 1, "feed_forward", activation="gelu_tanh")),
    (
        "llama",
        "attention_scale",
        "1.1 times",
        lambda model: with_part(model, 1, "mixer", scale=1.1 * model.spec.blocks[1].mixer.scale),
    ),
    ("llama", "scale", "gate matrix is 1.001 times", lambda model: with_weight(model, "1.gate", lambda w: 1.001 * w)),
    ("llama", "swap", "gate and up", lambda model: with_swapped(model, "1.gate", "1.up")),
    ("llama", "rope_scaling", "0.5 times as fast", lambda model: with_rope(model, scaling=LinearScaling(2.0))),
    ("qwen3_moe", "swap", "experts 0 and 1", lambda model: with_weight(model, "1.expert_down", first_two_swapped)),
    ("llama", None, "None of", lambda model: with_weight(model, "1.down", lambda w: w.at[3, 4].set(0))),
    ("gemma2", "softcap", "left out", lambda model: with_part(model, 1, "mixer", softcap=None)),
    ("gpt_oss", "sinks", "left out", lambda model: with_weight(model, "1.sinks", lambda w: w - 1e4)),
    ("gpt_oss", "dropped_bias", "value bias", lambda model: with_weight(model, "1.value_bias", lambda w: 0 * w)),
    ("qwen3_moe", "renormalisation", "not renorm", lambda model: with_part(model, 1, "feed_forward", normalise=False)),
]


@pytest.mark.parametrize(
    ("name", "cause", "words", "plant"),
    # Each further family compiles a search of its own.
    [pytest.param(*each, id=str(each[1]), marks=() if each[0] == "llama" else pytest.mark.thorough) for each in FAULTS],
)
def test_a_fault_in_one_layer(name, cause, words, plant):
    report = jaxref.check(model_of(name), **float32_dump(plant(model_of(name))), precision="f32")
    assert (report.verdict, report.first_layer, report.cause) == ("fault", 1, cause)
    assert words in report.explanation


def test_a_fault_in_one_layer_is_named_from_the_logits_alone(llama):
    report = jaxref.check(llama, **without_layers(float32_dump(with_rope(llama, base=5e5))), precision="f32")
    assert report.explanation == "The dump fits if rope's base is 500000 instead of 10000, in layer 1."


def test_positions_that_jump_at_a_boundary(llama, monkeypatch):
    angles = Rope.angles
    with monkeypatch.context() as patch:
        patch.setattr(Rope, "angles", lambda rope, at, *more: angles(rope, at + (at >= 30), *more))
        # A window that changes nothing keeps the patched programs apart from all others.
        dump = float32_dump(with_part(with_part(llama, 0, "mixer", window=999), 1, "mixer", window=999))
    report = jaxref.check(llama, **dump, precision="f32")
    assert (report.first_position, report.first_layer, report.cause) == (30, 0, "position_offset")
    assert "1 too high from position 30 on, in every layer" in report.explanation


@pytest.mark.thorough
def test_a_state_lost_at_a_boundary():
    def forget(state):
        lost = jax.tree.map(lambda array: 0 * array, state.blocks[1])
        return state.replace(blocks=(state.blocks[0], lost, *state.blocks[2:]))

    model = model_of("qwen3_5")
    report = jaxref.check(model, **float32_dump(model, cut=24, at_cut=forget), precision="f32")
    assert (report.first_layer, report.first_position, report.cause) == (1, 24, "lost_state")


@pytest.mark.thorough
def test_an_engine_narrower_than_declared():
    report = jaxref.check(model_of("gemma2"), **arrays_of(kept("d037")), precision="f16")
    assert report.cause == "precision" and "mixer's norm is rounded to bfloat16" in report.explanation
    report = jaxref.check(model_of("qwen3_moe"), **arrays_of(kept("d026")), precision="f32")
    assert report.cause == "precision" and "computes in bfloat16" in report.explanation


@pytest.mark.parametrize("form", [dict, lambda dump: top_entries(dump, 20)], ids=["logits", "top"])
def test_a_slight_scale_of_the_embedding_is_no_rounding(llama, form):
    dump = form(float32_dump(llama.replace(spec=replace(llama.spec, embedding_scale=0.9999))))
    report = jaxref.check(llama, **{name: each for name, each in dump.items() if name != "layers"}, precision="f32")
    assert (report.first_site, report.cause) == ("embedding", "scale") and "is 0.9999 times" in report.explanation
    assert "also fits if what each sublayer adds is 1.0001 times" in report.explanation


def test_an_error_that_only_has_a_roundings_size_has_no_cause(llama, clean):
    noise = 3e-4 * clean["logits"].std() * np.random.default_rng(0).normal(size=clean["logits"].shape)
    report = jaxref.check(llama, TOKENS, clean["logits"] + noise, clean["layers"], precision="f32")
    assert report.cause is None and "as large as computing in float16" in report.explanation


@pytest.mark.parametrize(("others", "words"), [(0, "read zeros for positions 8 to 15"), (1, "other keys and values")])
def test_a_page_of_the_cache_that_is_not_its_own(llama, others, words):
    other = jaxref.forward(llama, jaxref.init_state(llama.spec, capacity=64, dtype=np.float32), [TOKENS[:23:-1]]).state

    def stale(own, theirs):
        return own.at[..., 8:16, :].set(others * theirs[..., 8:16, :])

    dump = float32_dump(
        llama, cut=24, at_cut=lambda state: state.replace(blocks=jax.tree.map(stale, state.blocks, other.blocks))
    )
    report = jaxref.check(llama, **dump, precision="f32")
    assert (report.first_position, report.cause) == (24, "cache_rows") and words in report.explanation


@pytest.mark.thorough
def test_keys_that_are_missed_from_a_boundary(llama):
    hidden = (np.arange(len(TOKENS))[:, None] >= 30) & np.isin(np.arange(64), range(5, 12))
    dump = with_hooks(llama, {"*.mixer.scores": lambda scores: jnp.where(hidden, -1e30, scores)})
    report = jaxref.check(llama, **dump, precision="f32")
    assert report.cause == "mask" and "from position 30 on miss the keys of positions 5 to 11" in report.explanation


@pytest.mark.thorough
def test_a_norm_that_overflows(llama, clean):
    limit = np.quantile(np.mean(clean["layers"][0] ** 2, axis=-1), 0.8).item()
    dump = with_hooks(llama, {"1.*.norm.variance": lambda x: jnp.where(x > limit, jnp.inf, x)})
    assert jaxref.check(llama, **dump, precision="f32").cause == "overflow"


@pytest.mark.thorough
def test_a_cache_that_only_decoding_reads_is_named(llama):
    logits = jaxref.Reference.load(checkpoint("llama")).with_kv_storage("fp8+from:30").step_every(TOKENS)
    report = jaxref.check(llama, TOKENS, logits.astype(np.float32), precision="f32")
    assert report.cause == "precision" and 'kv="fp8+from:30"' in report.explanation


@pytest.mark.thorough
def test_a_cause_among_sites_is_placed_in_its_own_layer(llama):
    engine, state = with_weight(llama, "1.value", lambda w: 2 * w), jaxref.init_state(llama.spec, dtype=np.float32)
    sites = jaxref.forward(engine, state, [TOKENS], capture=["*.mixer.heads", "*.middle"]).captured
    report = jaxref.check(llama, TOKENS, sites=sites, precision="f32")
    assert (report.first_site, report.cause) == ("1.mixer.heads", "scale")
    assert "the value matrix is 2 times the model's, in layer 1." in report.explanation
