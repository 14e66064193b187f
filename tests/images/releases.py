"""A config in the form of each family's releases, whose heads and patches are of the released sizes."""

TEXT = {"vocab_size": 300_000, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 6}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "rms_norm_eps": 1e-6}
QWEN2 = {key: value for key, value in TEXT.items() if key != "head_dim"}
QWEN2 |= {"rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]}, "rope_theta": 1e4}
QWEN3_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True, "mrope_section": [12, 10, 10]}
QWEN3_5 = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "num_hidden_layers": 4}
QWEN3_5 |= {"linear_value_head_dim": 16, "rope_parameters": QWEN3_ROPE | {"partial_rotary_factor": 1.0}}
GEMMA4 = {"use_bidirectional_attention": "vision", "global_head_dim": 128, "hidden_size_per_layer_input": 32}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 3, "vocab_size_per_layer_input": 300_000}
RELEASES = {
    "qwen2_vl": QWEN2 | {"vision_config": {"hidden_size": 128}},
    "qwen2_5_vl": QWEN2 | {"vision_config": {"hidden_size": 1280, "out_hidden_size": 128}},
    "qwen3_vl": {
        "text_config": TEXT | {"model_type": "qwen3_vl_text", "rope_scaling": QWEN3_ROPE},
        "vision_config": {"out_hidden_size": 128},
    },
    "qwen3_5": {
        "text_config": TEXT | QWEN3_5 | {"model_type": "qwen3_5_text"},
        "vision_config": {"out_hidden_size": 128},
    },
    "gemma3": {
        "text_config": TEXT | {"model_type": "gemma3_text", "query_pre_attn_scalar": 64},
        "vision_config": {"image_size": 896, "patch_size": 14, "vision_use_head": False},
    },
    "gemma4": {
        "text_config": TEXT | GEMMA4 | {"model_type": "gemma4_text"},
        "vision_config": {"use_clipped_linears": True, "standardize": True},
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
        "vision_config": {"model_type": "pixtral", "patch_size": 14, "hidden_act": "silu"},
        "spatial_merge_size": 2,
    },
}
RELEASES = {name: {"model_type": name} | config for name, config in RELEASES.items()}
