"""A tiny checkpoint of every family in each of its formats."""

import numpy as np

import jaxref
from jaxref.architectures.registry import FAMILIES, spec_from_config
from jaxref.loading import fresh
from tests.architectures.as_released import AS_RELEASED
from tests.checkpoint.tiny import ABSENT, DATA, changed, config_of, write_folder
from tests.peers import to_gguf

# The families that have no stored case, as changes to one that has.
DERIVED = {
    "deepseek_v2": ("deepseek_v3", {"scoring_func": "softmax", "topk_method": "greedy", "norm_topk_prob": False}),
    "glm4_moe": ("qwen3_moe", {
        "n_routed_experts": 6, "first_k_dense_replace": 1, "n_shared_experts": 1, "routed_scaling_factor": 1.5,
        "n_group": 1, "topk_group": 1, "partial_rotary_factor": 0.5, "use_qk_norm": True,
        **dict.fromkeys(("use_sliding_window", "max_window_layers", "decoder_sparse_step", "mlp_only_layers"), ABSENT),
    }),
    "mixtral": ("mistral", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": None}),
    "qwen2": ("mistral", {}),
    "qwen2_moe": ("qwen3_moe", {"shared_expert_intermediate_size": 20, "norm_topk_prob": False, "head_dim": ABSENT}),
    "qwen3": ("mistral", {"head_dim": 24}),
    "qwen3_5_moe": ("qwen3_5", {
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 12,
    }),
}  # fmt: skip
NO_RMS, LAYER_NORM = {"rms_norm_eps": ABSENT}, {"rms_norm_eps": ABSENT, "layer_norm_eps": 1e-3}
FULL_ONLY, NO_QWEN_WINDOWS = (
    {"sliding_window": ABSENT},
    dict.fromkeys(("use_sliding_window", "max_window_layers"), ABSENT),
)
WHOLE_HEADS = FULL_ONLY | {"num_key_value_heads": ABSENT}
TWO_HYBRID_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
DERIVED |= {
    "cohere2": ("mistral", LAYER_NORM | {
        "sliding_window_pattern": 2, "logit_scale": 0.3, "rotary_pct": 1.0, "tie_word_embeddings": True}),
    "gemma": ("mistral", FULL_ONLY | {"head_dim": 24, "hidden_act": "gelu", "tie_word_embeddings": True}),
    "glm4": ("mistral", FULL_ONLY | {"head_dim": 24, "attention_bias": True}),
    "glm4_moe_lite": ("deepseek_v3", {"scoring_func": ABSENT}),
    "gpt2": ("mistral", WHOLE_HEADS | NO_RMS | {
        "n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 2048, "n_ctx": 2048, "tie_word_embeddings": True,
        **dict.fromkeys(("hidden_size", "num_attention_heads", "num_hidden_layers", "max_position_embeddings"), ABSENT),
        **dict.fromkeys(("intermediate_size", "hidden_act", "rope_theta"), ABSENT),
    }),
    "gpt_neox": ("mistral", WHOLE_HEADS | LAYER_NORM | {"hidden_act": "gelu", "rotary_pct": 0.5, "rope_theta": ABSENT}),
    "granite": ("granitemoe", dict.fromkeys(("num_local_experts", "num_experts_per_tok"), ABSENT)),
    "ministral3": ("mistral", FULL_ONLY | {"head_dim": 24, "rope_theta": ABSENT, "rope_parameters": {
        "rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 8, "mscale": 1.0,
        "mscale_all_dim": 0.7, "llama_4_scaling_beta": 0.3}}),
    "olmo2": ("mistral", FULL_ONLY),
    "olmo3": ("mistral", {"layer_types": ["sliding_attention", "full_attention"], "rope_theta": 5e5, "rope_scaling": {
        "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}),
    "olmoe": ("mistral", FULL_ONLY | {"num_experts": 4, "num_experts_per_tok": 2}),
    "phi": ("mistral", WHOLE_HEADS | LAYER_NORM | {"hidden_act": "gelu_new", "rope_theta": 10000.0}),
    "qwen2_vl": ("mistral", {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}),
    "qwen3_vl": ("mistral", FULL_ONLY | {"head_dim": 24}),
    "qwen3_vl_moe": ("qwen3_moe", NO_QWEN_WINDOWS | {"norm_topk_prob": True}),
    "qwen4": ("qwen4_exp", TWO_HYBRID_LAYERS | {"intermediate_size": 24, **dict.fromkeys((
        "num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size", "seed",
        "norm_topk_prob", "ple_layer_ids", "ple_embed_dim", "ple_conv_kernel_size", "ngram_size", "heads_per_ngram",
        "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "split_ngram_parts"), ABSENT)}),
    "qwen4_moe": ("qwen4_exp", TWO_HYBRID_LAYERS | {"ple_layer_ids": []}),
    "smollm3": ("mistral", FULL_ONLY | {"no_rope_layers": [0, 1]}),
}  # fmt: skip
INDEXER = {"index_n_heads": 16, "index_head_dim": 12, "index_topk": 6}
DERIVED |= {
    "deepseek_v32": ("deepseek_v3", INDEXER),
    "glm_moe_dsa": ("deepseek_v3", INDEXER | {
        "num_hidden_layers": 4, "first_k_dense_replace": 4, "indexer_types": ["full", "shared"] * 2}),
    "deepseek_v4": ("mistral", INDEXER | {
        "num_key_value_heads": 1, "head_dim": 16, "qk_rope_head_dim": 4, "q_lora_rank": 12, "sliding_window": 5,
        "o_groups": 2, "o_lora_rank": 10, "index_topk": 3, "compress_ratios": [128, 4], "compress_rate_hca": 7,
        "compress_rope_theta": 500.0, "hc_mult": 2, "hc_sinkhorn_iters": 3, "hc_eps": 1e-6, "num_hash_layers": 1,
        "n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "routed_scaling_factor": 1.5, "norm_topk_prob": True, "scoring_func": "sqrtsoftplus", "swiglu_limit": 1.5,
        "intermediate_size": ABSENT}),
    "gemma4": ("mistral", {
        "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2,
        "head_dim": 8, "global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 256, "use_double_wide_mlp": True,
        "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8,
        "final_logit_softcapping": 5.0, "hidden_act": ABSENT, "rope_theta": ABSENT, "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.25}}}),
    "mimo_v2_flash": ("mistral", {
        "num_key_value_heads": 1, "head_dim": 24, "v_head_dim": 10, "n_routed_experts": 4, "num_experts_per_tok": 2,
        "moe_intermediate_size": 8, "rope_theta": 5e6, "swa_rope_theta": 1e4, "partial_rotary_factor": 0.334,
        "hybrid_layer_pattern": [0, 1], "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 24,
        "swa_v_head_dim": 10, "attention_value_scale": 0.707, "topk_method": "noaux_tc"}),
}  # fmt: skip
NO_ATTENTION = dict.fromkeys(("num_attention_heads", "num_key_value_heads", "rope_theta", "sliding_window"), ABSENT)
LFM2 = {"rms_norm_eps": ABSENT, "sliding_window": ABSENT, "norm_eps": 1e-3, "layer_types": ["conv", "full_attention"]}
MAMBA = {"sliding_window": ABSENT, "mamba_n_heads": 8, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 6}
DERIVED |= {
    "falcon_h1": ("mistral", MAMBA | {
        "head_dim": 12, "mamba_d_ssm": 128, "mamba_d_conv": 4, "mamba_rms_norm": True, "mamba_norm_before_gate": False,
        "attention_in_multiplier": 0.9, "attention_out_multiplier": 0.8, "key_multiplier": 0.4,
        "ssm_in_multiplier": 0.7, "ssm_out_multiplier": 0.6, "ssm_multipliers": [0.3, 0.5, 0.7, 0.9, 1.1],
        "mlp_multipliers": [0.5, 0.3], "embedding_multiplier": 1.5, "lm_head_multiplier": 0.5}),
    "granitemoehybrid": ("granitemoe", MAMBA | {
        "layer_types": ["mamba", "attention"], "shared_intermediate_size": 20, "mamba_d_conv": 4, "mamba_expand": 2,
        "position_embedding_type": "nope"}),
    "kimi_linear": ("mistral", {
        "sliding_window": ABSENT, "num_key_value_heads": 4, "rms_norm_eps": 1e-6, "kv_lora_rank": 12,
        "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6, "num_experts": 4, "num_experts_per_token": 2,
        "moe_intermediate_size": 8, "num_shared_experts": 1, "first_k_dense_replace": 1,
        "moe_router_activation_func": "sigmoid", "linear_attn_config": {
            "kda_layers": [1], "full_attn_layers": [2], "num_heads": 4, "head_dim": 10, "short_conv_kernel_size": 4}}),
    "lfm2": ("mistral", LFM2 | {"block_multiple_of": 8}),
    "lfm2_moe": ("mistral", LFM2 | {
        "num_dense_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8,
        "tie_word_embeddings": True}),
    "mamba2": ("mistral", NO_ATTENTION | {
        **dict.fromkeys(("intermediate_size", "max_position_embeddings", "rms_norm_eps"), ABSENT),
        "num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 6}),
    "nemotron_h": ("mistral", {
        "hidden_act": ABSENT, "sliding_window": ABSENT, "num_hidden_layers": 4, "hybrid_override_pattern": "M*-E",
        "layer_norm_epsilon": 1e-5, "head_dim": 12, "mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2,
        "ssm_state_size": 5, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8,
        "moe_shared_expert_intermediate_size": 12, "moe_latent_size": 32, "routed_scaling_factor": 1.5,
        "conv_kernel": 4, "n_shared_experts": 1, "norm_topk_prob": True, "n_group": 1}),
    "olmo_hybrid": ("mistral", {"sliding_window": ABSENT, "linear_num_key_heads": 2, "linear_key_head_dim": 6}),
}  # fmt: skip
DERIVED |= {family: (None, config) for family, config in AS_RELEASED.items()}
WITH_GGUF = [family for family in FAMILIES if FAMILIES[family].model_types[0] in to_gguf.ARCHITECTURES]

NO_ROPE = dict.fromkeys(("rope_theta", "rope_scaling", "rope_parameters"), ABSENT)
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2.0}
# A family, keys that disagree, and what transformers takes them for.
DISAGREEMENTS = [
    ("llama", {"rope_theta": 500.0, "rope_parameters": {"rope_theta": 70.0}}, {"rope_theta": 70.0}),
    ("llama", {"rope_scaling": YARN, "rope_parameters": LINEAR}, {"rope_scaling": YARN}),
    ("llama", {"rope_scaling": LINEAR, "rope_parameters": {"rope_theta": 70.0}}, {"rope_scaling": LINEAR}),
    ("llama", {"rope_scaling": LINEAR | {"type": "yarn"}}, {"rope_scaling": LINEAR}),
    ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 16},
     {"rope_scaling": YARN | {"original_max_position_embeddings": 16}}),
    ("qwen3_5", {"partial_rotary_factor": 0.25, "rope_parameters": {"partial_rotary_factor": 0.5}},
     {"partial_rotary_factor": 0.5}),
    ("gemma3", {"rope_local_base_freq": 30.0, "rope_parameters": {
        "sliding_attention": {"rope_theta": 70.0}, "full_attention": {}}}, {"rope_local_base_freq": 70.0}),
    ("minimax_m2", {"rotary_dim": 4, "partial_rotary_factor": 1.0}, {"rotary_dim": ABSENT}),
    ("gpt_oss", {"experts_per_token": 1}, {}),
]  # fmt: skip


def family_config(family, changes=None):
    case, own = DERIVED.get(family, (family, {}))
    changes = own | {"model_type": FAMILIES[family].model_types[0]} | (changes or {})
    return config_of(case, changes) if case else changed(changes, None)


def random_tensors(config):
    """In steps of 1/64, so that a GGUF holds them exactly, in bfloat16 and with 1 added to a gain."""
    tensors = fresh.random_tensors(spec_from_config(config))
    return {name: (np.round(each * 64) / 64).astype(each.dtype) for name, each in tensors.items()}


def folder_of(family, scratch):
    if family not in DERIVED:
        return DATA / family
    return write_folder(scratch / family, family_config(family), random_tensors(family_config(family)))


def small_model(family):
    if family not in DERIVED:
        return jaxref.load(DATA / family)
    config = family_config(family)
    return jaxref.Model.from_source(spec_from_config(config), jaxref.MemorySource(random_tensors(config)))


def gguf_of(family, scratch):
    path = scratch / f"{family}.gguf"
    to_gguf.write(path, family_config(family), to_gguf.read_tensors(folder_of(family, scratch)))
    return path
