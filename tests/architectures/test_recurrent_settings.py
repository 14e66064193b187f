"""The settings of the families with recurrent layers."""

import math

import pytest

import jaxref
from tests.architectures.test_settings import spec_of
from tests.checkpoint.tiny import ABSENT

# fmt: off
SAME_MODEL = [
    ("mamba2", {"norm_before_gate": True, "rms_norm": True, "intermediate_size": 128, "time_step_scale": 1.0,
                "time_step_init_scheme": "random", "time_step_limit": [0.0, math.inf]}),
    ("mamba2", {"time_step_limit": [0.0, {"__float__": "Infinity"}]}),
    ("nemotron_h", {"time_step_limit": [0.0, 1e308], "attention_head_dim": 12,
                    "attention_bias": True, "n_groups": ABSENT, "mamba_n_groups": 2}),
    ("nemotron_h", {"hybrid_override_pattern": ABSENT, "num_hidden_layers": ABSENT,
                    "layers_block_type": ["mamba", "attention", "mlp", "moe"]}),
    ("lfm2", {"block_dim": 64, "conv_dim": 64, "conv_dim_out": 64, "num_heads": 4, "block_norm_eps": 1e-3,
              "block_use_swiglu": True, "use_pos_enc": True, "block_use_xavier_init": True,
              "block_ff_dim": 80, "intermediate_size": 999, "tie_word_embeddings": ABSENT, "tie_embedding": False,
              "layer_types": ABSENT, "full_attn_idxs": [1]}),
    ("falcon_h1", {"mamba_use_mlp": True, "mlp_expansion_factor": 8, "attn_layer_indices": None}),
    ("granitemoehybrid", {"normalization_function": "rmsnorm", "init_method": "mup", "mamba_d_head": "auto"}),
    ("kimi_linear", {"mla_use_nope": True, "use_grouped_topk": True, "moe_layer_freq": 1, "num_expert_group": 1,
                     "topk_group": 1, "moe_renormalize": True, "head_dim": 72, "num_nextn_predict_layers": 0}),
]
REFUSED = [
    *(("mamba2", "time_step_limit", limit) for limit in ([1, 0.5], [0], "none", [0, math.nan], [math.inf] * 2)),
    ("mamba2", "n_groups", 3),
    ("mamba2", "num_heads", 6),
    ("mamba2", "head_dim", 8),
    ("mamba2", "conv_kernel", 65),
    ("mamba2", "rms_norm", False),
    ("nemotron_h", "hybrid_override_pattern", "MX"),
    ("nemotron_h", "hybrid_override_pattern", "M" * 2000),
    ("nemotron_h", "layers_block_type", [["mamba"]]),
    ("granitemoehybrid", "position_embedding_type", "alibi"),
    ("falcon_h1", "ssm_multipliers", [1.0]),
    ("lfm2", "layer_types", ["conv", "sliding_attention"]),
    ("lfm2", "block_use_swiglu", False),
    ("kimi_linear", "mla_use_nope", False),
    ("kimi_linear", "linear_attn_config", {"kda_layers": [0], "full_attn_layers": [1]}),
    ("kimi_linear", "linear_attn_config", {"kda_layers": [1], "full_attn_layers": [2], "gate_lower_bound": -5}),
    ("olmo_hybrid", "linear_num_value_heads", 3),
]
# fmt: on


@pytest.mark.parametrize(("family", "changes"), SAME_MODEL)
def test_the_spellings_and_surplus_keys_of_releases_change_nothing(family, changes):
    assert spec_of(family, **changes) == spec_of(family)


@pytest.mark.parametrize(("family", "key", "value"), REFUSED, ids=lambda value: str(value)[:24])
def test_a_setting_that_makes_no_model_or_another_one_is_named(family, key, value):
    with pytest.raises(jaxref.JaxrefError, match=key):
        spec_of(family, **{key: value})


@pytest.mark.parametrize(
    ("changes", "turns"),
    [
        ({"rope_theta": None}, False),
        ({"rope_parameters": {"rope_theta": None}}, False),
        ({"rope_theta": ABSENT, "rope_parameters": None}, True),
    ],
)
def test_only_a_null_base_switches_off_olmo_hybrids_rope(changes, turns):
    assert bool(spec_of("olmo_hybrid", **changes).blocks[1].mixer.rope) == turns
