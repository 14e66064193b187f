"""A setting is applied, known to be harmless, or refused by name."""

import math
from dataclasses import replace

import numpy as np
import pytest

import jaxref
from jaxref.architectures.registry import FAMILIES, spec_from_config
from jaxref.layers.gated_delta import GatedDelta
from tests.architectures.variants import DISAGREEMENTS, NO_ROPE, WITH_GGUF, YARN, family_config, gguf_of
from tests.checkpoint.tiny import ABSENT, DATA, LLAMA_GGUF, altered_gguf, config_of
from tests.peers.to_gguf import ARCHITECTURES

FULL = "full_attention"


def spec_of(family, **changes):
    return spec_from_config(family_config(family, changes))


def gguf_spec(tmp_path, family, keys, tensors=None):
    """`keys` are given without the architecture's prefix."""
    original = gguf_of(family, tmp_path)
    architecture = ARCHITECTURES[FAMILIES[family].model_types[0]]
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    return jaxref.open(altered_gguf(tmp_path / "altered.gguf", original, keys, tensors))[0]


def windows(spec):
    return [block.mixer.window for block in spec.blocks]


@pytest.mark.parametrize("other", sorted(DATA.glob("*/config.other.json")), ids=lambda path: path.parent.name)
def test_both_spellings_give_one_spec(other):
    assert jaxref.open(other)[0] == jaxref.open(other.parent)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_unknown_key_is_named(family):
    assert spec_of(family).family == family
    with pytest.raises(jaxref.UnsupportedError, match="'logit_warp'"):
        spec_of(family, logit_warp=2)


@pytest.mark.parametrize("family", WITH_GGUF)
def test_an_unknown_gguf_key_is_named(tmp_path, family):
    with pytest.raises(jaxref.UnsupportedError, match=r"\.logit_warp'"):
        gguf_spec(tmp_path, family, {"logit_warp": 2})


def test_an_unknown_key_is_named_at_any_depth():
    text = config_of("gemma3")
    for config, name in (
        ({"model_type": "gemma3", "text_config": text, "warp": 2}, "'warp'"),
        ({"model_type": "gemma3", "text_config": text | {"warp": 2}}, r"'text_config\.warp'"),
        (text | {"rope_scaling": YARN | {"warp": 2}}, r"'rope_scaling\.warp'"),
    ):
        with pytest.raises(jaxref.UnsupportedError, match=name):
            spec_from_config(config)


def test_an_unknown_family_is_named_with_the_known_ones(tmp_path):
    with pytest.raises(jaxref.UnsupportedError, match=r"'mamba'.*nearest family is llama"):
        spec_of("llama", model_type="mamba")
    with pytest.raises(jaxref.UnsupportedError, match=r"'rwkv7'.*'llama'"):
        jaxref.open(altered_gguf(tmp_path / "model.gguf", keys={"general.architecture": "rwkv7"}))
    with pytest.raises(jaxref.UnsupportedError, match="'adapter'"):
        jaxref.open(altered_gguf(tmp_path / "model.gguf", keys={"general.type": "adapter"}))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "hidden_act", "xielu"),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "num_key_value_heads", 3),
        ("llama", "hidden_size", "64"),
        ("qwen2", "is_causal", False),
        ("llama", "rms_norm_eps", -1e-5),
        ("gemma3", "use_bidirectional_attention", True),
        ("qwen3", "layer_types", [FULL]),
        ("qwen3", "layer_types", [FULL, "sparse_attention"]),
        ("qwen3_moe", "num_experts_per_tok", 7),
        ("qwen3_5", "attn_output_gate", False),
        ("deepseek_v3", "n_group", 5),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("minimax_m2", "attn_type_list", [1, 0]),
        ("qwen4_exp", "ple_layer_ids", [5]),
    ],
)
def test_a_value_that_is_not_handled_is_named(family, key, value):
    with pytest.raises(jaxref.JaxrefError, match=key):
        spec_of(family, **{key: value})


def test_theta_is_read_in_every_spelling():
    old = family_config("qwen3_5", NO_ROPE | {"rope_theta": 123.0, "rope_scaling": YARN})
    new = family_config("qwen3_5", NO_ROPE | {"rope_parameters": YARN | {"rope_type": "yarn", "rope_theta": 123.0}})
    wrapped = [{"model_type": "qwen3_5", "text_config": text} for text in (old, new)]
    (spec,) = {replace(spec_from_config(config), vision=None) for config in (old, new, *wrapped)}
    assert (spec.blocks[3].mixer.rope.base, spec.blocks[3].mixer.rope.scaling.factor) == (123, 4)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mistral", {"rope_scaling": {"type": "xdrope", "factor": 2.0}}, "'xdrope'"),
        ("mistral", {"rope_theta": math.nan}, "rope_theta is nan"),
        ("mistral", {"rope_scaling": {"factor": 2.0}}, "factor"),
        ("gemma3", {"rope_scaling": YARN | {"truncate": False}}, "truncate"),
        ("phi3", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "'linear'"),
    ],
)
def test_an_unknown_rope_is_an_error(family, changes, message):
    with pytest.raises(jaxref.JaxrefError, match=message):
        spec_of(family, **changes)


def test_rope_freqs_divide_the_frequencies(tmp_path):
    divisors = np.arange(1.0, 9.0)
    path = altered_gguf(tmp_path / "model.gguf", tensors={"rope_freqs.weight": divisors})
    for plain, scaled in zip(jaxref.open(LLAMA_GGUF)[0].blocks, jaxref.open(path)[0].blocks, strict=True):
        np.testing.assert_array_equal(scaled.mixer.rope.frequencies(), plain.mixer.rope.frequencies() / divisors)
    with pytest.raises(jaxref.CheckpointError, match=r"rope_freqs\.weight"):
        jaxref.open(altered_gguf(tmp_path / "model.gguf", tensors={"rope_freqs.weight": divisors - 1}))


@pytest.mark.parametrize(
    ("family", "on"), [("qwen2", [None, 4]), ("qwen3", [None, 4]), ("qwen2_moe", [4, None]), ("qwen3_moe", [4, 4])]
)
def test_a_window_that_is_switched_off_is_none(family, on):
    window = {"sliding_window": 4, "max_window_layers": 1}
    assert spec_of(family, use_sliding_window=False, **window) == spec_of(family, sliding_window=None)
    assert windows(spec_of(family, use_sliding_window=True, **window)) == on


def yarn_gain(strength):
    return 1 + 0.1 * strength * math.log(4)


@pytest.mark.parametrize(("turning", "all_dims"), [(1.0, 1.0), (0.707, 0.707), (0.5, 1.5)])
def test_mscale_all_dim_enters_the_softmax_scale(tmp_path, turning, all_dims):
    mixer = spec_of("deepseek_v3", rope_scaling=YARN | {"mscale": turning, "mscale_all_dim": all_dims}).blocks[0].mixer
    scale = pytest.approx(yarn_gain(all_dims) ** 2 / math.sqrt(24), rel=1e-14)
    assert (mixer.scale, mixer.rope.gain) == (scale, pytest.approx(yarn_gain(turning) / yarn_gain(all_dims), rel=1e-14))
    spec = gguf_spec(tmp_path, "deepseek_v3", {"rope.scaling.yarn_log_multiplier": 0.1 * all_dims})
    assert (spec.blocks[0].mixer.scale, spec.blocks[0].mixer.rope.gain) == (scale, 1)
    assert any("mscale" in note for note in spec.notes)


def test_a_float32_setting_is_its_shortest_decimal():
    assert jaxref.open(LLAMA_GGUF)[0].head.norm.epsilon == 1e-5


def test_null_and_zero_mean_what_they_do_in_transformers():
    block = spec_of("deepseek_v3", rope_interleave=None, routed_scaling_factor=0).blocks[1]
    assert (block.mixer.rope.pairing, block.feed_forward.scale) == ("halves", 0)
    assert not spec_of("mistral", rope_scaling=YARN | {"truncate": None}).blocks[0].mixer.rope.scaling.truncate


def test_qwen4_turns_whole_heads_by_default():
    ropes = [spec_of(family, **NO_ROPE).blocks[3].mixer.rope for family in ("qwen4_exp", "qwen3_5")]
    assert [rope.dims for rope in ropes] == [16, 4]


# fmt: off
RELEASED_KEYS = {
    "llama": {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"dtype": "q4"},
              "max_sequence_length": 2048, "_name_or_path": "x", "unsloth_fixed": True, "sliding_window": None},
    "qwen2": {"use_mrope": False, "generation_config": {"temperature": 0.6}},
    "granite": {"init_method": "mup"},
    "qwen3_moe": {"shared_expert_intermediate_size": 0, "use_qk_norm": True, "qkv_bias": False,
                  "router_aux_loss_coef": 0.0, "output_router_logits": False},
    "qwen3_next": {"use_sliding_window": False},
    "qwen3_5": {"mamba_ssm_dtype": "float32", "mlp_only_layers": [], "mtp_num_hidden_layers": 1,
                "mtp_use_dedicated_embeddings": False, "output_gate_type": "swish", "partial_rotary_factor": 0.5},
    "qwen4_exp": {"mtp": {"hybrid": True, "num_hidden_layers": 1}, "mamba_ssm_dtype": "float32"},
    "gemma2": {"cache_implementation": "hybrid", "hidden_act": "gelu_pytorch_tanh", "sliding_window_size": 16},
    "gemma3": {"_sliding_window_pattern": 6, "use_bidirectional_attention": False},
    "gpt_oss": {"initial_context_length": 64, "quantization_config": {"quant_method": "mxfp4"}},
    "deepseek_v2": {"aux_loss_alpha": 0.001, "seq_aux": True, "ep_size": 1, "auto_map": {"AutoConfig": "x"}},
    "llama4": {"_attn_implementation_autoset": True, "attn_temperature_tuning": 4, "for_llm_compressor": False,
               "no_rope_layers": [], "router_jitter_noise": 0.0},
    "phi3": {"attention_bias": False, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "full_attn_mod": 1, "mlp_bias": False,
             "interpolate_factor": 1, "lm_head_bias": False},
    "minimax_m2": {"attn_type_list": [1, 1], "layernorm_mlp_beta": 1.0, "mlp_intermediate_size": 8192, "use_mtp": True,
                   "num_mtp_modules": 3, "mtp_transformer_layers": 1, "shared_intermediate_size": 0,
                   "shared_moe_mode": "sigmoid", "sliding_window": None},
}
# fmt: on


@pytest.mark.parametrize("family", RELEASED_KEYS)
def test_the_surplus_keys_of_releases_change_nothing(family):
    assert spec_of(family, **RELEASED_KEYS[family]) == spec_of(family)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_keys_that_fine_tuning_tools_leave_change_nothing(family):
    left = {"model_name": "x", "use_grouped_mm": True, "for_llm_compressor": True, "internal_version": "1"}
    assert spec_of(family, badwordsids=[[0]], is_causal=True, **left) == spec_of(family)


@pytest.mark.parametrize(("family", "both", "meant"), DISAGREEMENTS)
def test_of_two_spellings_the_one_that_transformers_reads_is_applied_and_noted(family, both, meant):
    spec = spec_of(family, **NO_ROPE | both)
    assert spec == spec_of(family, **NO_ROPE | meant)
    assert "transformers" in spec.notes[0]


def test_a_key_that_transformers_ignores_is_noted():
    spec = spec_of("qwen3", rope_scaling=YARN | {"attn_factor": 0.88})
    assert spec == spec_of("qwen3", rope_scaling=YARN) and "attn_factor" in spec.notes[0]


def test_a_wrapper_may_leave_most_keys_to_their_defaults():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    spec = spec_from_config({"model_type": "gemma3", "text_config": text, "eos_token_id": [1, 106]})
    full = spec.blocks[5].mixer
    assert (spec.vocab, spec.head.tied, full.heads, full.head_dim, full.rope.base) == (262208, True, 8, 256, 1e6)
    assert windows(spec)[:7] == [1024] * 5 + [None, 1024]


@pytest.mark.parametrize(("family", "tied"), [("qwen3_5", False), ("llama4", True)])
def test_the_config_that_owns_the_head_says_if_it_is_tied(family, tied):
    text = family_config(family, {"tie_word_embeddings": True})
    assert spec_from_config({"model_type": family, "text_config": text, "tie_word_embeddings": False}).head.tied is tied


def test_gguf_may_list_its_layer_types(tmp_path):
    spec = gguf_spec(tmp_path, "gemma3", {"attention.sliding_window_pattern": [False, True] * 3})
    assert windows(spec) == [None, 16] * 3
    spec = gguf_spec(tmp_path, "llama4", {"attention.rope_pattern": [True, False, True, True]})
    assert [block.mixer.rope is not None for block in spec.blocks] == [True, False, True, True]
    spec = gguf_spec(
        tmp_path, "qwen3_next", {"attention.recurrent_layers": [True, False], "full_attention_interval": 4}
    )
    assert [isinstance(block.mixer, GatedDelta) for block in spec.blocks] == [True, False]


def test_what_an_early_gguf_lacks_is_as_in_llama_cpp(tmp_path):
    lacking = dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "attention.sliding_window"), ABSENT)
    spec = gguf_spec(tmp_path, "gemma2", lacking)
    assert (spec.blocks[0].mixer.softcap, spec.head.softcap, windows(spec)) == (50, 30, [4096, None])
    lacking = dict.fromkeys(("expert_feed_forward_length", "expert_shared_feed_forward_length"), ABSENT)
    assert gguf_spec(tmp_path, "qwen2_moe", lacking) == gguf_spec(tmp_path, "qwen2_moe", {})


def test_a_gguf_that_does_not_say_how_biased_experts_are_scored_takes_the_sigmoid(tmp_path):
    spec = gguf_spec(tmp_path, "deepseek_v3", {"expert_gating_func": ABSENT})
    assert spec == gguf_spec(tmp_path, "deepseek_v3", {}) and any("expert_gating_func" in note for note in spec.notes)


def test_a_window_on_a_llama_gguf_is_noted_and_not_applied(tmp_path):
    spec = gguf_spec(tmp_path, "llama", {"attention.sliding_window": 4})
    assert windows(spec) == [None, None] and "window" in spec.notes[0]


def test_gemma3s_local_base_is_unknown_to_other_families():
    scaling = {"rope_type": "default", "rope_local_base_freq": 5.0}
    with pytest.raises(jaxref.UnsupportedError, match="rope_local_base_freq"):
        spec_from_config(config_of("llama", {"rope_parameters": ABSENT, "rope_theta": 1e4, "rope_scaling": scaling}))
