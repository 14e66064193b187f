"""Small configs that have every kind of layer between them, under the name of what each adds."""

from typing import Any

# Heads of 16 channels, and a width of 64, are the smallest that a GPU runs by the same kernels as a real model's.
SIZES = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
DENSE = SIZES | {"num_key_value_heads": 2, "intermediate_size": 96}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
INDEXER = {"index_n_heads": 16, "index_head_dim": 16, "index_topk": 6}

CONFIGS: dict[str, dict[str, Any]] = {
    "attention": DENSE | {"model_type": "llama"},
    "EAGLE-3": DENSE | {
        "model_type": "llama", "num_hidden_layers": 2, "drafter": DENSE | {
            "model_type": "llama", "architectures": ["LlamaForCausalLMEagle3"],
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]}}},
    "draft layers": DENSE | ROUTED | {
        "model_type": "glm4_moe", "head_dim": 16, "n_routed_experts": 4, "num_nextn_predict_layers": 1,
        "drafter": True},
    "layer norm and GELU": SIZES | {"model_type": "gpt2"},
    "experts and sinks": DENSE | {
        "model_type": "gpt_oss", "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2,
        "sliding_window": 24},
    "layer inputs": DENSE | {
        "model_type": "gemma4_text", "layer_types": ["full_attention"], "head_dim": 16, "global_head_dim": 32,
        "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 256, "enable_moe_block": True, "num_experts": 4,
        "top_k_experts": 2, "moe_intermediate_size": 32, "final_logit_softcapping": 5.0},
    "latent attention": SIZES | INDEXER | ROUTED | {
        "model_type": "deepseek_v32", "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 24,
        "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "first_k_dense_replace": 0,
        "n_routed_experts": 8, "n_group": 4, "topk_group": 2},
    "compressed attention": SIZES | INDEXER | ROUTED | {
        "model_type": "deepseek_v4", "num_key_value_heads": 1, "head_dim": 16, "qk_rope_head_dim": 4, "q_lora_rank": 16,
        "sliding_window": 8, "o_groups": 2, "o_lora_rank": 16, "compress_ratios": [4], "hc_mult": 2,
        "num_hash_layers": 1, "n_routed_experts": 4},
    "gated delta and n-grams": SIZES | ROUTED | {
        "model_type": "qwen4_exp_text", "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"],
        "num_key_value_heads": 2, "head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
        "linear_key_head_dim": 32, "linear_value_head_dim": 32, "num_experts": 4, "shared_expert_intermediate_size": 32,
        "hc_count": 2, "hc_lowrank": 8, "ple_layer_ids": [1], "heads_per_ngram": 2, "eos_token_id": 2,
        "indexer_n_heads": 16, "indexer_head_dim": 16, "indexer_budget": 16, "indexer_compress_ratio": 4},
    "decay by channel": DENSE | {
        "model_type": "kimi_linear", "num_key_value_heads": 4, "num_experts": 4, "num_experts_per_token": 2,
        "moe_intermediate_size": 32, "first_k_dense_replace": 1, "linear_attn_config": {
            "kda_layers": [1], "full_attn_layers": [], "num_heads": 4, "head_dim": 16, "short_conv_kernel_size": 4}},
    "Mamba-2": {
        "model_type": "mamba2", "vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 1, "num_heads": 8,
        "head_dim": 16, "n_groups": 2, "state_size": 16},
    "AltUp": DENSE | {
        "model_type": "gemma3n_text", "head_dim": 16, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 256, "laurel_rank": 8, "activation_sparsity_pattern": [0.6]},
    "sparse mixer": DENSE | {"model_type": "phimoe", "num_local_experts": 4, "router_jitter_noise": 0.2},
    "normed experts": DENSE | ROUTED | {
        "model_type": "muse_spark_text", "head_dim": 16, "num_local_experts": 4, "moe_hidden_size": 32},
    "short convolution": DENSE | {"model_type": "lfm2", "layer_types": ["conv"]},
}  # fmt: skip
