"""Each family against transformers in true float64, with settings that the conformance cases lack."""
# ruff: noqa: C408  (the settings are keyword arguments of transformers' configs)

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import jaxref
from jaxref.architectures.registry import FAMILIES, spec_from_config
from tests.architectures.as_released import AS_RELEASED, WRAPPERS
from tests.architectures.variants import DISAGREEMENTS, NO_ROPE, family_config
from tests.checkpoint.tiny import ABSENT, assert_same_model, changed, tensors_of, write_folder
from tests.matrix.checkpoints import write_checkpoint
from tests.peers import smollm2, true_float64

TOLERANCE = 1e-10
END = 2
TOKENS = [5, 41, 17, 17, 8, END, 30, 3, 44, 12, 9, END, END, 27, 19, 36]
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

BASE = dict(
    vocab_size=47, hidden_size=24, num_hidden_layers=2, num_attention_heads=6, num_key_value_heads=2,
    max_position_embeddings=64, rms_norm_eps=1e-3, pad_token_id=None, bos_token_id=1, eos_token_id=END,
)  # fmt: skip
DENSE = dict(intermediate_size=20)
ROUTED = dict(num_experts=5, num_experts_per_tok=3, moe_intermediate_size=10)
SHARED = ROUTED | dict(shared_expert_intermediate_size=14)
MIXTRAL = DENSE | dict(num_local_experts=5, num_experts_per_tok=3)
GROUPED = DENSE | dict(n_routed_experts=12, num_experts_per_tok=3, moe_intermediate_size=10, n_group=3, topk_group=2)
LATENT = GROUPED | dict(num_key_value_heads=6, kv_lora_rank=10, qk_nope_head_dim=6, qk_rope_head_dim=8, v_head_dim=5)
HYBRID = dict(
    head_dim=8, linear_num_key_heads=3, linear_num_value_heads=6, linear_key_head_dim=5, linear_value_head_dim=7,
    linear_conv_kernel_dim=3, layer_types=[FULL, LINEAR],
)  # fmt: skip
# With few heads, many of an indexer's scores are exactly 0, and transformers breaks such ties as it pleases.
INDEXER = dict(index_n_heads=24, index_head_dim=10, index_topk=5)
COMPRESSED = INDEXER | dict(
    num_key_value_heads=1, head_dim=14, qk_rope_head_dim=6, q_lora_rank=7, sliding_window=3, o_groups=3, o_lora_rank=5,
    index_topk=2, compress_rope_theta=70.0, hc_mult=3, hc_eps=1e-3, swiglu_limit=0.8, n_routed_experts=5,
    num_experts_per_tok=3, moe_intermediate_size=10,
)  # fmt: skip
GEMMA4 = DENSE | dict(head_dim=6, global_head_dim=16, sliding_window=3, final_logit_softcapping=4.0)
LLAMA4 = DENSE | dict(head_dim=8, intermediate_size_mlp=28, num_local_experts=3, attention_chunk_size=5, floor_scale=3)
QWEN_VISION = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=2, out_hidden_size=24, patch_size=2)
KIMI_VISION = dict(hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, patch_size=2)
QWEN4 = dict(
    hc_count=3, hc_lowrank=5, indexer_n_heads=12, indexer_head_dim=10, indexer_budget=6, indexer_compress_ratio=3,
    output_gate_type="sigmoid",
)  # fmt: skip
NO_RMS, WHOLE_HEADS = dict(rms_norm_eps=ABSENT), dict(num_key_value_heads=ABSENT)
LAYER_NORM = NO_RMS | dict(layer_norm_eps=1e-3)
VISION = dict(
    hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=2
)


def rope(kind="default", **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 50.0, **parameters}}


def yarn(**parameters):
    return rope("yarn", factor=4.0, original_max_position_embeddings=16, **parameters)


def case(name, model_type, settings, *, wrapper=None, as_in_memory=False):
    """`as_in_memory` saves under the names of transformers' modules, with experts fused, not under the release's."""
    return pytest.param(model_type, changed(BASE, settings), wrapper, as_in_memory, id=name)


# fmt: off
CASES = [
    case("llama-biases-tied", "llama", DENSE | rope("linear", factor=3.0) | dict(
        attention_bias=True, mlp_bias=True, tie_word_embeddings=True, head_dim=10, hidden_act="gelu")),
    case("llama-yarn", "llama", DENSE | yarn(attention_factor=1.3, beta_fast=2.0, beta_slow=0.3, truncate=False) | dict(
        head_dim=16, num_key_value_heads=1, hidden_act="relu")),
    case("mistral-layer-types", "ministral", DENSE | dict(head_dim=4, sliding_window=3, layer_types=[FULL, SLIDING])),
    case("mistral-wrapped", "mistral", DENSE | dict(sliding_window=None), wrapper=("mistral3", dict(
        vision_config=VISION | dict(model_type="pixtral"), tie_word_embeddings=False))),
    case("mixtral-fused", "mixtral", MIXTRAL | dict(sliding_window=1, head_dim=6), as_in_memory=True),
    case("qwen2-windows", "qwen2", DENSE | yarn() | dict(
        use_sliding_window=True, sliding_window=4, max_window_layers=1)),
    case("qwen2_moe-dense-first", "qwen2_moe", DENSE | SHARED | dict(
        decoder_sparse_step=2, norm_topk_prob=True, qkv_bias=False, use_sliding_window=True, sliding_window=5)),
    case("qwen3-biases", "qwen3", DENSE | dict(head_dim=8, attention_bias=True) | rope(
        "llama3", factor=4.0, low_freq_factor=0.5, high_freq_factor=2.0, original_max_position_embeddings=32)),
    case("qwen3_moe-dense-last", "qwen3_moe", DENSE | ROUTED | dict(
        mlp_only_layers=[1], norm_topk_prob=False, use_sliding_window=True, sliding_window=6), as_in_memory=True),
    case("qwen3_next-biases", "qwen3_next", DENSE | SHARED | HYBRID | yarn() | dict(
        attention_bias=True, mlp_only_layers=[0], norm_topk_prob=False)),
    case("qwen3_5-gelu", "qwen3_5_text", DENSE | HYBRID | dict(
        hidden_act="gelu_pytorch_tanh", linear_num_value_heads=3, linear_conv_kernel_dim=2)),
    case("qwen3_5_moe-wrapped-tied", "qwen3_5_moe_text", SHARED | HYBRID, wrapper=("qwen3_5_moe", dict(
        vision_config=QWEN_VISION, tie_word_embeddings=True))),
    case("qwen4_exp-sizes", "qwen4_exp_text", SHARED | HYBRID | dict(
        hc_count=3, hc_lowrank=5, ple_layer_ids=[2], ple_embed_dim=18, ple_conv_kernel_size=2, ngram_size=4,
        heads_per_ngram=3, ngram_vocab_size_base=23, make_ngram_vocab_size_divisible_by=7, split_ngram_parts=5,
        indexer_n_heads=12, indexer_kv_heads=1, indexer_head_dim=10, indexer_budget=6, indexer_compress_ratio=3,
        norm_topk_prob=False, attention_bias=True, tie_word_embeddings=True)),
    case("granitemoe-fused", "granitemoe", MIXTRAL | dict(
        attention_bias=True, attention_multiplier=0.3, embedding_multiplier=2.5, residual_multiplier=0.7,
        logits_scaling=1.5), as_in_memory=True),
    case("gemma2-uncapped", "gemma2", DENSE | dict(
        head_dim=8, query_pre_attn_scalar=5, sliding_window=3, layer_types=[FULL, SLIDING], attention_bias=True,
        attn_logit_softcapping=None, final_logit_softcapping=None, tie_word_embeddings=False)),
    case("gemma3-wrapped", "gemma3_text", DENSE | dict(
        head_dim=8, query_pre_attn_scalar=5, sliding_window=3, sliding_window_pattern=2, rope_parameters={
            FULL: yarn()["rope_parameters"], SLIDING: rope("linear", factor=2.0)["rope_parameters"]},
    ), wrapper=("gemma3", dict(vision_config=VISION, mm_tokens_per_image=4))),
    case("gpt_oss-plain-rope", "gpt_oss", MIXTRAL | rope() | dict(
        head_dim=6, sliding_window=2, attention_bias=False, swiglu_limit=0.8, swiglu_alpha=1.2)),
    case("deepseek_v2-groups", "deepseek_v2", LATENT | yarn(mscale=0.6, mscale_all_dim=1.4) | dict(
        q_lora_rank=7, topk_method="group_limited_greedy", attention_bias=True, mlp_bias=True,
        routed_scaling_factor=3.0)),
    case("deepseek_v3-halves", "deepseek_v3", LATENT | yarn(mscale_all_dim=0.8) | dict(
        q_lora_rank=None, rope_interleave=False, first_k_dense_replace=0, n_shared_experts=2, norm_topk_prob=False,
    ), as_in_memory=True),
    case("deepseek_v32", "deepseek_v32", LATENT | INDEXER | yarn(mscale=0.7, mscale_all_dim=1.2) | dict(
        q_lora_rank=7, mlp_layer_types=["sparse", "dense"], attention_bias=True)),
    case("glm_moe_dsa", "glm_moe_dsa", LATENT | INDEXER | rope() | dict(
        q_lora_rank=7, num_hidden_layers=5, first_k_dense_replace=4, index_topk_pattern="FSFSS"), as_in_memory=True),
    case("deepseek_v4", "deepseek_v4", COMPRESSED | dict(
        num_hidden_layers=3, compress_ratios=[0, 4, 128, 0], compress_rate_hca=5, num_hash_layers=1, rope_theta=30.0,
        rope_scaling=dict(type="yarn", factor=4.0, original_max_position_embeddings=16))),
    case("deepseek_v4-sizes", "deepseek_v4", COMPRESSED | dict(
        compress_ratios=[4, 128], compress_rate_csa=3, compress_rate_hca=1, mlp_layer_types=["moe", "hash_moe"],
        hc_mult=1, hc_sinkhorn_iters=1, o_groups=4, scoring_func="sigmoid", mlp_bias=True, tie_word_embeddings=True,
        rope_scaling=dict(type="yarn", factor=4.0, original_max_position_embeddings=16, attention_factor=1.3),
    ), as_in_memory=True),
    case("mimo_v2_flash", "mimo_v2_flash", GROUPED | dict(
        num_key_value_heads=1, head_dim=12, v_head_dim=5, sliding_window_size=3, attention_bias=True)),
    case("gemma4-shared-keys-wrapped", "gemma4_text", GEMMA4 | dict(
        num_hidden_layers=5, layer_types=[SLIDING, SLIDING, FULL, SLIDING, FULL], num_kv_shared_layers=2,
        hidden_size_per_layer_input=5, vocab_size_per_layer_input=50, use_double_wide_mlp=True, pad_token_id=0,
    ), wrapper=("gemma4", dict(vision_config=VISION | dict(
        num_key_value_heads=2, head_dim=4, position_embedding_size=4)))),
    case("gemma4-experts", "gemma4_text", GEMMA4 | dict(
        hidden_size_per_layer_input=0, attention_k_eq_v=True, num_global_key_value_heads=1, attention_bias=True,
        enable_moe_block=True, num_experts=5, top_k_experts=3, moe_intermediate_size=10, rope_parameters={
            FULL: rope("proportional", partial_rotary_factor=0.4, factor=2.0)["rope_parameters"],
            SLIDING: yarn()["rope_parameters"]})),
    case("llama4-two-experts", "llama4_text", LLAMA4 | dict(
        num_experts_per_tok=2, moe_layers=[0], no_rope_layers=[0, 1], use_qk_norm=False, attention_bias=True)),
    case("llama4-wrapped-tied", "llama4_text", LLAMA4 | dict(
        attention_chunk_size=None, no_rope_layer_interval=2, attn_temperature_tuning=False, tie_word_embeddings=True,
    ), wrapper=("llama4", dict(vision_config=VISION | dict(
        vision_output_dim=8, projector_input_dim=8, projector_output_dim=8)))),
    case("phi3-partial", "phi3", DENSE | dict(
        num_attention_heads=3, num_key_value_heads=1, sliding_window=7, original_max_position_embeddings=8,
    ) | rope("longrope", partial_rotary_factor=0.75, short_factor=[1, 1.2, 1.5], long_factor=[1.1, 2, 4], factor=3.0)),
    case("glm4_moe-groups", "glm4_moe", GROUPED | dict(
        head_dim=8, attention_bias=True, use_qk_norm=False, first_k_dense_replace=0, n_shared_experts=3,
        routed_scaling_factor=1.7)),
    case("minimax_m2-fused", "minimax_m2", MIXTRAL | dict(head_dim=6), as_in_memory=True),
    case("gpt2", "gpt2", NO_RMS | WHOLE_HEADS | dict(layer_norm_epsilon=1e-3, max_position_embeddings=len(TOKENS))),
    case("gpt2-scales-untied", "gpt2", NO_RMS | WHOLE_HEADS | dict(
        n_inner=20, scale_attn_weights=False, scale_attn_by_inverse_layer_idx=True, activation_function="relu2",
        tie_word_embeddings=False)),
    case("gpt_neox", "gpt_neox", DENSE | LAYER_NORM | WHOLE_HEADS | dict(
        num_attention_heads=3, rotary_pct=0.5, rotary_emb_base=50)),
    case("gpt_neox-in-turn", "gpt_neox", DENSE | LAYER_NORM | WHOLE_HEADS | yarn(partial_rotary_factor=0.75) | dict(
        num_attention_heads=3, use_parallel_residual=False, attention_bias=False, hidden_act="gelu_fast",
    ), as_in_memory=True),
    case("phi", "phi", DENSE | LAYER_NORM | rope(partial_rotary_factor=0.4) | dict(head_dim=10)),
    case("phi-normed-tied", "phi", DENSE | LAYER_NORM | dict(qk_layernorm=True, tie_word_embeddings=True)),
    case("cohere2", "cohere2", DENSE | LAYER_NORM | rope() | dict(
        head_dim=10, sliding_window=3, sliding_window_pattern=2, logit_scale=0.7, attention_bias=True)),
    case("olmo2", "olmo2", DENSE | rope() | dict(head_dim=10, attention_bias=True)),
    case("olmo3", "olmo3", DENSE | dict(
        sliding_window=3, layer_types=[SLIDING, FULL], rope_theta=50.0, rope_scaling=dict(
            rope_type="yarn", factor=4.0, original_max_position_embeddings=16, attention_factor=1.2))),
    case("olmoe", "olmoe", DENSE | dict(num_experts=5, num_experts_per_tok=3)),
    case("granite", "granite", DENSE | dict(
        attention_bias=True, mlp_bias=True, attention_multiplier=0.3, embedding_multiplier=2.5, residual_multiplier=0.7,
        logits_scaling=1.5, tie_word_embeddings=True)),
    case("smollm3", "smollm3", DENSE | dict(no_rope_layer_interval=2, use_sliding_window=True, sliding_window=5)),
    case("ministral3-wrapped", "ministral3", DENSE | dict(head_dim=8, sliding_window=9) | rope(
        "yarn", factor=16.0, original_max_position_embeddings=4, mscale=1.0, mscale_all_dim=0.6,
        llama_4_scaling_beta=0.3,
    ), wrapper=("mistral3", dict(vision_config=VISION | dict(model_type="pixtral"), tie_word_embeddings=True))),
    case("gemma", "gemma", DENSE | dict(head_dim=10, num_key_value_heads=1, hidden_act="gelu")),
    case("glm4", "glm4", DENSE | rope() | dict(head_dim=12)),
    case("glm4_moe_lite", "glm4_moe_lite", LATENT | dict(q_lora_rank=7, mlp_layer_types=["sparse", "dense"])),
    case("kimi_k25", "deepseek_v3", LATENT | yarn(mscale=1.0, mscale_all_dim=1.0) | dict(
        q_lora_rank=7, first_k_dense_replace=1, n_group=1, topk_group=1,
    ), wrapper=("kimi_k25", dict(vision_config=KIMI_VISION, projection_hidden_size=16, tie_word_embeddings=False))),
    case("qwen2_vl-tied", "qwen2_vl_text", DENSE | rope(mrope_section=[1, 2, 2]) | dict(
        hidden_size=30, num_attention_heads=3, num_key_value_heads=1,
    ), wrapper=("qwen2_vl", dict(vision_config=dict(depth=1, embed_dim=8, num_heads=2, patch_size=2),
                                 tie_word_embeddings=True))),
    case("qwen2_5_vl-windows", "qwen2_5_vl_text", DENSE | yarn(mrope_section=[1, 1, 2]) | dict(
        num_attention_heads=3, num_key_value_heads=1, use_sliding_window=True, sliding_window=4, max_window_layers=1,
    ), wrapper=("qwen2_5_vl", dict(vision_config=QWEN_VISION))),
    case("qwen3_vl", "qwen3_vl_text", DENSE | rope(mrope_section=[3, 1, 1], mrope_interleaved=True) | dict(
        head_dim=10, attention_bias=True), wrapper=("qwen3_vl", dict(vision_config=QWEN_VISION))),
    case("qwen3_vl_moe", "qwen3_vl_moe_text", DENSE | ROUTED | dict(head_dim=10, mlp_only_layers=[0]),
         wrapper=("qwen3_vl_moe", dict(vision_config=QWEN_VISION))),
    case("qwen3_vl_moe-square", "qwen3_vl_moe_text", DENSE | ROUTED | dict(moe_intermediate_size=12),
         wrapper=("qwen3_vl_moe", dict(vision_config=QWEN_VISION))),
    case("qwen4-wrapped", "qwen4_text", DENSE | HYBRID | QWEN4 | rope(partial_rotary_factor=0.5),
         wrapper=("qwen4", dict(vision_config=QWEN_VISION))),
    case("qwen4_moe", "qwen4_moe_text", SHARED | HYBRID | QWEN4 | dict(
        ple_layer_ids=[2], ple_embed_dim=18, heads_per_ngram=3, ngram_vocab_size_base=23, split_ngram_parts=2,
        num_mtp_layers=1)),
]
LFM2 = DENSE | dict(rms_norm_eps=ABSENT, norm_eps=1e-3, layer_types=["conv", FULL])
LFM2_MOE = LFM2 | ROUTED | dict(num_dense_layers=1, routed_scaling_factor=1.3)
MAMBA2 = dict.fromkeys(("num_attention_heads", "num_key_value_heads", "max_position_embeddings"), ABSENT) | dict(
    rms_norm_eps=ABSENT, layer_norm_epsilon=1e-3, num_heads=6, head_dim=8, n_groups=2, state_size=5, chunk_size=6)
NEMOTRON = GROUPED | dict(
    rms_norm_eps=ABSENT, num_hidden_layers=ABSENT, layer_norm_epsilon=1e-3, head_dim=10, mamba_num_heads=6,
    mamba_head_dim=7, n_groups=3, ssm_state_size=5, chunk_size=6, moe_shared_expert_intermediate_size=14,
    routed_scaling_factor=2.5)
MAMBA = DENSE | dict(mamba_n_heads=6, mamba_n_groups=2, mamba_d_state=5, mamba_d_conv=3, mamba_chunk_size=6)
GRANITE4 = MAMBA | dict(
    layer_types=["mamba", "attention"], shared_intermediate_size=14, attention_multiplier=0.3, embedding_multiplier=2.5,
    residual_multiplier=0.7, logits_scaling=1.5)
FALCON = MAMBA | rope() | dict(
    head_dim=10, mamba_d_ssm=42, attention_in_multiplier=0.9, attention_out_multiplier=0.8, key_multiplier=0.4,
    ssm_in_multiplier=1.2, ssm_out_multiplier=0.6, ssm_multipliers=[0.3, 0.5, 0.7, 0.9, 1.1],
    mlp_multipliers=[0.55, 0.35], embedding_multiplier=1.7, lm_head_multiplier=0.65)
KIMI = DENSE | dict(
    num_key_value_heads=6, kv_lora_rank=10, qk_nope_head_dim=6, qk_rope_head_dim=3, v_head_dim=5, num_experts=12,
    num_experts_per_token=3, moe_intermediate_size=10, linear_attn_config=dict(
        kda_layers=[1], full_attn_layers=[2], num_heads=4, head_dim=7, short_conv_kernel_size=3))
OLMO = DENSE | dict(linear_num_key_heads=3, linear_key_head_dim=5, linear_value_head_dim=7, linear_conv_kernel_dim=3)
CASES += [
    case("lfm2", "lfm2", LFM2 | dict(block_ff_dim=50, block_ffn_dim_multiplier=1.3, block_multiple_of=8)),
    case("lfm2-biases", "lfm2", LFM2 | rope() | dict(
        layer_types=None, full_attn_idxs=[0], conv_bias=True, conv_L_cache=5, block_auto_adjust_ff_dim=False,
        head_dim=10, tie_word_embeddings=False)),
    case("lfm2_moe", "lfm2_moe", LFM2_MOE),
    case("lfm2_moe-unbiased", "lfm2_moe", LFM2_MOE | dict(
        num_dense_layers=0, use_expert_bias=False, norm_topk_prob=False), as_in_memory=True),
    case("mamba2", "mamba2", MAMBA2 | dict(tie_word_embeddings=True)),
    case("mamba2-limits", "mamba2", MAMBA2 | dict(
        expand=3, head_dim=12, n_groups=1, conv_kernel=2, use_bias=True, use_conv_bias=False, hidden_act="gelu",
        time_step_limit=[0.3, 0.9])),
    case("nemotron_h", "nemotron_h", NEMOTRON | dict(hybrid_override_pattern="ME*-")),
    case("nemotron_h-latent", "nemotron_h", NEMOTRON | dict(
        layers_block_type=["attention", "moe", "mamba"], moe_latent_size=9, mlp_bias=True, use_bias=True,
        norm_topk_prob=False, tie_word_embeddings=True), as_in_memory=True),
    case("granitemoehybrid", "granitemoehybrid", GRANITE4 | MIXTRAL | dict(position_embedding_type="nope")),
    case("granitemoehybrid-dense-rope", "granitemoehybrid", GRANITE4 | rope() | dict(
        num_local_experts=0, num_experts_per_tok=0, position_embedding_type="rope", mamba_proj_bias=True,
        attention_bias=True, tie_word_embeddings=True)),
    case("falcon_h1", "falcon_h1", FALCON | dict(mamba_rms_norm=True, mamba_norm_before_gate=False)),
    case("falcon_h1-unnormed", "falcon_h1", FALCON | dict(mamba_d_ssm=None, projectors_bias=True)),
    case("falcon_h1-norm-first", "falcon_h1", FALCON | dict(
        mamba_rms_norm=True, mamba_proj_bias=True, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)),
    case("kimi_linear", "kimi_linear", KIMI),
    case("kimi_linear-groups", "kimi_linear", KIMI | dict(
        q_lora_rank=7, attention_bias=True, num_expert_group=3, topk_group=2, num_shared_experts=2,
        moe_renormalize=False, mlp_layer_types=["sparse", "dense"]), as_in_memory=True),
    case("olmo_hybrid", "olmo_hybrid", OLMO | dict(rope_parameters=dict(rope_theta=None))),
    case("olmo_hybrid-rope", "olmo_hybrid", OLMO | dict(
        layer_types=[FULL, LINEAR], linear_num_value_heads=3, linear_allow_neg_eigval=False, attention_bias=True,
    ), as_in_memory=True),
]


def released(family, name="", *, as_in_memory=False, wrapper=None, **changes):
    settings = copy.deepcopy(changed(AS_RELEASED[family], dict(vocab_size=47) | changes))
    model_type, wrapper = FAMILIES[family].model_types[0], wrapper or WRAPPERS.get(family)
    return pytest.param(model_type, settings, wrapper, as_in_memory, id="-".join(filter(None, (family, name))))


BIASES = dict(attention_bias=True)
CLIP = dict(vision_config=VISION | dict(model_type="clip_vision_model"), image_token_index=41)
CASES += [
    *map(released, AS_RELEASED),
    released("afmoe", "biases", as_in_memory=True, mup_enabled=False, num_shared_experts=2, **BIASES),
    released("apertus", "gelu", hidden_act="gelu", rope_scaling=ABSENT, rope_theta=ABSENT, **BIASES),
    released("cohere", "wrapped", use_qk_norm=False, **BIASES, wrapper=("aya_vision", dict(
        vision_config=VISION | dict(model_type="siglip_vision_model")))),
    released("cohere2_moe", "softmax-summed", as_in_memory=True, rms_norm_eps=ABSENT, layer_norm_eps=1e-3,
             expert_selection_fn="softmax", shared_expert_combination_strategy="sum", layer_types=ABSENT,
             first_k_dense_replace=2, prefix_dense_sliding_window_pattern=2),
    released("ernie4_5", "biases", use_bias=True, tie_word_embeddings=False),
    released("ernie4_5_moe", "floor", as_in_memory=True, use_bias=True, moe_norm_min=0.5, num_hidden_layers=4,
             moe_layer_interval=2, moe_layer_start_index=0, moe_layer_end_index=2),
    released("exaone", "in-memory", as_in_memory=True, mlp_bias=True, **BIASES),
    released("exaone4", "no-window", sliding_window=None, layer_types=[FULL, FULL], sliding_window_pattern=None),
    released("exaone4", "wrapped", wrapper=("exaone4_5", dict(vision_config=QWEN_VISION | dict(
        num_key_value_heads=2, out_hidden_size=32)))),
    released("exaone_moe", "in-memory", as_in_memory=True, norm_topk_prob=False, num_shared_experts=2),
    released("gemma3n", "other-stream", altup_num_inputs=3, altup_active_idx=1, altup_correct_scale=False,
             num_kv_shared_layers=0, intermediate_size=[24, 8, 16, 24], **BIASES),
    released("glm5_next", "shared-choice", as_in_memory=True, num_hidden_layers=3, mlp_layer_types=["sparse"] * 3,
             first_k_dense_replace=0, layer_types=[FULL, FULL, LINEAR], indexer_types=["full", "shared", "full"],
             linear_attn_config=dict(num_heads=3, head_dim=6, gate_lower_bound=None, safe_gate=False), **BIASES),
    released("gpt_bigcode", "many-keys", multi_query=False, scale_attn_weights=False, n_inner=20),
    released("hunyuan_v1_moe", "yarn", as_in_memory=True, rope_scaling=yarn()["rope_parameters"], rope_theta=ABSENT,
             **BIASES),
    released("hy_v3", "biases", as_in_memory=True, mlp_bias=True, num_shared_experts=2, **BIASES),
    released("hy_v4", "yarn", as_in_memory=True, n_group=3, topk_group=2, **BIASES, **yarn(mscale_all_dim=0.8)),
    released("laguna", "by-channel", as_in_memory=True, gating="per-element", moe_router_logit_softcapping=0.0,
             **BIASES),
    released("lfm3", "wrapped-plain", use_sandwich_norm=False, use_attention_gate=False, conv_bias=True, wrapper=(
        "lfm3_vl", dict(vision_config=VISION, projector_hidden_size=8))),
    released("lfm3", "in-memory", as_in_memory=True, **BIASES),
    released("mellum", "dense-first", as_in_memory=True, mlp_layer_types=["dense", "sparse"], norm_topk_prob=False),
    released("minicpm3", "long", q_lora_rank=None, mlp_bias=True, scale_depth=None, rope_scaling=dict(
        type="longrope", short_factor=[1.1, 2.0], long_factor=[1.5, 4.0], original_max_position_embeddings=8)),
    released("minimax_m3_vl", "no-local-block", as_in_memory=True, sparse_attention_config=ABSENT, index_n_heads=2,
             layer_types=["indexed_attention"] * 2, index_head_dim=6, index_block_size=2, index_topk_blocks=2,
             index_local_blocks=0),
    released("mistral4", "halves", as_in_memory=True, rope_interleave=False, norm_topk_prob=False),
    released("muse_glimmer", "yarn", layer_rope_theta=[0, 50.0], **BIASES, **yarn()),
    released("muse_spark", "dense-first", mlp_layer_types=["dense", "sparse"], residual_gate_temperature=0.05),
    released("nemotron", "biases", mlp_bias=True, **BIASES),
    released("phimoe", "short", as_in_memory=True, original_max_position_embeddings=32, sliding_window=5,
             rope_scaling=AS_RELEASED["phimoe"]["rope_scaling"] | dict(original_max_position_embeddings=32)),
    released("stablelm", "in-turn", qk_layernorm=False, use_parallel_residual=False, use_qkv_bias=False),
    released("starcoder2", "unbiased", use_bias=False, sliding_window=None),
    released("step3p7", "biases", as_in_memory=True, mlp_bias=True, query_pre_attn_scalar=5, **BIASES,
             swiglu_limits_shared=[0.7, 0.0, 0.0]),
    case("llava", "llama", DENSE, wrapper=("llava", CLIP)),
    case("llava-qwen2-tied", "qwen2", DENSE | dict(tie_word_embeddings=True), wrapper=("llava", CLIP)),
    case("olmoe-clipped", "olmoe", DENSE | dict(num_experts=5, num_experts_per_tok=3, clip_qkv=0.7)),
]
# fmt: on


def save_random_model(folder, model_type, settings, wrapper, as_in_memory):
    config, model_class = transformers.AutoConfig.for_model(model_type, **settings), transformers.AutoModelForCausalLM
    if wrapper:
        config = transformers.AutoConfig.for_model(wrapper[0], text_config=config.to_dict(), **wrapper[1])
        model_class = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = model_class.from_config(config, dtype=torch.bfloat16)
    # As initialised, biases and gains would be 0 or 1, and a misplaced one would move nothing.
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(0.7 if "norm" in name or ".ln_" in name else 0.0, 0.3)
        elif name.endswith("tid2eid"):
            tensor.random_(config.n_routed_experts)
    model.save_pretrained(folder, save_original_format=not as_in_memory)


@pytest.mark.parametrize(("model_type", "settings", "wrapper", "as_in_memory"), CASES)
def test_logits_are_transformers(tmp_path, model_type, settings, wrapper, as_in_memory, quick_compiling):
    save_random_model(tmp_path, model_type, settings, wrapper, as_in_memory)
    expected = true_float64.logits(true_float64.load(tmp_path), TOKENS)
    assert expected.std() > 0.1
    reference = jaxref.Reference.load(tmp_path).with_context(len(TOKENS))
    np.testing.assert_allclose(reference.step_every(TOKENS), expected, rtol=0, atol=TOLERANCE)
    reference.reset()
    np.testing.assert_allclose([reference.step(token) for token in TOKENS], expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("family", AS_RELEASED)
def test_a_releases_spelling_means_what_transformers_saves(family):
    config = family_config(family)
    saved = transformers.AutoConfig.for_model(**copy.deepcopy(config)).to_json_string(use_diff=False)
    found, expected = (replace(spec_from_config(each), limit=None) for each in (json.loads(saved), config))
    assert found == expected


@pytest.mark.parametrize(("family", "both", "_"), DISAGREEMENTS)
def test_spellings_that_disagree_mean_what_they_do_in_transformers(tmp_path, family, both, _):
    config = family_config(family, NO_ROPE | both)
    write_folder(tmp_path, config, tensors_of(family))
    expected = true_float64.logits(true_float64.load(tmp_path), TOKENS)
    np.testing.assert_allclose(jaxref.Reference.load(tmp_path).step_every(TOKENS), expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("as_in_memory", [False, True])
@pytest.mark.parametrize("wrapped", [pytest.param(each.values[:3], id=each.id) for each in CASES if each.values[2]])
def test_a_wrapper_that_transformers_loaded_and_saved_again_is_the_same_model(tmp_path, wrapped, as_in_memory):
    save_random_model(tmp_path / "first", *wrapped, as_in_memory)
    transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert_same_model(tmp_path / "first", tmp_path / "second")


@pytest.mark.parametrize("as_in_memory", [False, True])
def test_deepseek_v4_is_the_same_model_once_transformers_has_loaded_and_saved_it(tmp_path, as_in_memory):
    release = write_checkpoint("deepseek_v4", tmp_path / "release")
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        release, dtype="float32", output_loading_info=True
    )
    assert not any(problems.values()), problems
    model.save_pretrained(tmp_path / "saved", save_original_format=not as_in_memory)
    assert_same_model(release, tmp_path / "saved")


UNUSUAL = (
    "gemma4-shared-keys-wrapped glm_moe_dsa deepseek_v4 apertus gemma3n glm5_next hy_v4 minimax_m3_vl muse_spark phimoe"
)


@pytest.mark.parametrize("name", UNUSUAL.split())
def test_check_passes_bfloat16_hidden_states_of_unusual_layers(tmp_path, name, quick_compiling):
    save_random_model(tmp_path, *next(each.values for each in CASES if each.id == name))
    config, tokens = transformers.AutoConfig.from_pretrained(tmp_path), np.random.default_rng(0).integers(3, 47, 48)
    model_class = getattr(transformers, config.architectures[0])
    model = model_class.from_pretrained(tmp_path, dtype=torch.bfloat16, experts_implementation="eager")
    with torch.no_grad():
        out = model(torch.tensor(tokens[None]), output_hidden_states=True)
    report = jaxref.check(jaxref.load(tmp_path), tokens, out.logits, out.hidden_states, precision="bf16", cause=False)
    assert report.verdict == "rounding", str(report)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("outer", [True, ABSENT])
def test_a_wrapper_at_odds_with_its_text_model_has_transformers_head(tmp_path, outer, stored):
    wrapper = dict(vision_config=VISION | dict(model_type="pixtral"), tie_word_embeddings=not stored)
    save_random_model(tmp_path, "mistral", BASE | DENSE, ("mistral3", wrapper), False)
    config = changed(json.loads((tmp_path / "config.json").read_text()), {"tie_word_embeddings": outer})
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    np.testing.assert_array_equal(
        jaxref.load(tmp_path).head_matrix.data.astype(np.float32), model.lm_head.weight.detach().float()
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_an_absent_key_has_transformers_default(family):
    """Only sizes are given. Whatever else transformers then saves must change nothing."""
    model_type = FAMILIES[family].model_types[0]
    # These families' defaults alone do not make a model.
    needed = {"deepseek_v2": {"num_experts_per_tok": 2}, "glm4_moe": {"head_dim": 128}}.get(family, {})
    needed |= {"lfm2_moe": {"layer_types": [FULL] * 32}, "nemotron_h": {"layers_block_type": ["mamba", "moe"]}}.get(
        family, {}
    )
    if family == "qwen4_exp":
        needed = dict(
            indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=256, indexer_budget=8, indexer_compress_ratio=4
        )
    saved = json.loads(transformers.AutoConfig.for_model(model_type, **needed).to_json_string(use_diff=False))
    sizes = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "model_type", *needed)
    counts = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    bare = {key: value for key, value in saved.items() if key in (*sizes, *counts) or "intermediate_size" in key}
    assert spec_from_config(bare) == spec_from_config(saved)


def test_smollm2s_logits_are_transformers():
    folder, tokens = smollm2.folder(), [504, 3575, 282, 4649, 314]
    expected = true_float64.logits(true_float64.load(folder), tokens)
    np.testing.assert_allclose(jaxref.Reference.load(folder).step_every(tokens), expected, rtol=0, atol=TOLERANCE)
