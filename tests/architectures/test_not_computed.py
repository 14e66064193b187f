"""A setting that would change the model, and that jaxref does not compute, is refused where it would take effect."""

import jax
import numpy as np
import pytest

import jaxref
from jaxref.architectures.registry import spec_from_config
from tests.architectures.variants import NO_ROPE, family_config
from tests.cases import DATA, assert_close
from tests.checkpoint.tiny import ABSENT, altered_gguf

DUAL = "dual_chunk_attention_config"
TOKENS = np.arange(3, 19)


def spec_of(family, changes):
    return spec_from_config(family_config(family, changes))


@pytest.mark.parametrize(
    ("family", "key", "value", "tokens"),
    [
        ("qwen2", DUAL, {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}, 262144),
        ("qwen3_moe", DUAL, {"chunk_size": 64, "local_size": 8, "sparse_attention_enabled": True}, 64),
        ("qwen2", DUAL, {"chunk_size": 64, "local_size": 8, "original_max_position_embeddings": 50}, 50),
        ("qwen2", DUAL, {"chunk_size": 64, "local_size": 40}, 48),
        ("nemotron_h", "sliding_window", 12, 12),
    ],
)
def test_a_setting_that_only_long_runs_feel_limits_their_length(family, key, value, tokens):
    limit = spec_of(family, {key: value}).limit
    assert (limit.key, limit.tokens) == (key, tokens)


def test_every_way_to_run_is_exact_up_to_the_limit_and_refused_past_it():
    folder, overrides = DATA / "families" / "qwen2", {DUAL: {"chunk_size": 12, "local_size": 2}}
    expected = np.load(folder / "expected.npz")
    tokens, refused = expected["tokens"], pytest.raises(jaxref.UnsupportedError, match=f"past 12 tokens.*{DUAL}")
    reference, model = jaxref.Reference.load(folder, overrides=overrides), jaxref.load(folder, overrides=overrides)
    assert_close(reference.step_every(tokens[:12]), expected["logits"][:12], 1e-10)
    with refused:
        reference.step(tokens[12])
    with refused:
        jaxref.grads(model, tokens)
    with refused:
        jaxref.evaluate(model, [{"input_ids": tokens.tolist()}])
    with jax.enable_x64(True):
        state = jaxref.init_state(model.spec, 2, 16)
        with refused:
            jaxref.forward(model, state, [tokens, tokens])
        with refused:
            jaxref.loss(model, tokens)
        logits = np.asarray(jax.jit(jaxref.forward)(model, state, np.stack([tokens] * 2), np.array([12, 16])).logits)
    assert_close(logits[0, :12], expected["logits"][:12], 1e-10)
    assert np.isnan(logits[1, 12:]).all()


def test_a_window_that_llama_cpp_ignores_is_refused_past_its_length_unless_it_is_left_out(tmp_path):
    key = "llama.attention.sliding_window"
    path = altered_gguf(tmp_path / "model.gguf", keys={key: 8})
    with pytest.raises(jaxref.UnsupportedError, match=f"--ignore-key {key}"):
        jaxref.Reference.load(path).step(TOKENS)
    assert np.isfinite(jaxref.Reference.load(path, ignore_keys=[key]).step(TOKENS)).all()


@pytest.mark.parametrize(
    ("family", "key", "value", "beside"),
    [
        ("deepseek_v2", "norm_topk_prob", True, {}),
        ("deepseek_v4", "norm_topk_prob", False, {}),
        ("gemma3", "attn_logit_softcapping", 50.0, {}),
        ("gemma4", "layer_types", ["full_attention", "sliding_attention"] * 2, {"num_kv_shared_layers": 0}),
        ("olmo3", "rope_theta", 100.0, NO_ROPE),
        # Each of these is the file's only word on its setting, and transformers would take a default in its place.
        ("cohere2", "layer_switch", 2, {"sliding_window_pattern": ABSENT}),
        ("gemma", "hidden_activation", "silu", {"hidden_act": ABSENT}),
        ("gemma2", "hidden_act", "silu", {"hidden_activation": ABSENT}),
        ("gemma2", "sliding_window_size", 7, {"sliding_window": ABSENT}),
        ("glm4_moe_lite", "first_k_dense_replace", 2, {}),
        ("gpt_neox", "rope_theta", 500.0, NO_ROPE),
        ("gpt_neox", "partial_rotary_factor", 0.5, {"rotary_pct": ABSENT}),
        ("gpt_oss", "experts_per_token", 1, {"num_experts_per_tok": ABSENT}),
        ("llama4", "nope_layer_interval", 2, {"no_rope_layers": ABSENT, "no_rope_layer_interval": ABSENT}),
        ("mimo_v2_flash", "hybrid_layer_pattern", [1, 0], {}),
        ("mimo_v2_flash", "swa_rope_theta", 77.0, {}),
        ("mimo_v2_flash", "add_full_attention_sink_bias", True, {}),
        ("nemotron_h", "norm_eps", 1e-3, {"layer_norm_epsilon": ABSENT, "rms_norm_eps": ABSENT}),
    ],
)
def test_a_setting_that_transformers_would_drop_is_refused(family, key, value, beside):
    assert spec_of(family, beside | {key: ABSENT}).family == family
    with pytest.raises(jaxref.UnsupportedError, match=key):
        spec_of(family, beside | {key: value})


def test_gemma3s_final_softcap_is_refused_inside_a_wrapper():
    text = family_config("gemma3", {"final_logit_softcapping": 30.0})
    assert spec_from_config(text).head.softcap == 30
    with pytest.raises(jaxref.UnsupportedError, match=r"--ignore-key text_config\.final_logit_softcapping"):
        spec_from_config({"model_type": "gemma3", "text_config": text})
