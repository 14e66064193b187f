"""Tiny configs that are spelled as their families' releases are, with the features of those releases switched on.

Each is its family's config in the matrix, a case against transformers, and an input of llama.cpp's converter.
"""
# ruff: noqa: C408  (the settings are keyword arguments of transformers' configs)

from tests.checkpoint.tiny import ABSENT, changed

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
SIZES = dict(
    vocab_size=256, hidden_size=32, intermediate_size=24, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, max_position_embeddings=2048, rms_norm_eps=1e-3, bos_token_id=1, eos_token_id=2,
    pad_token_id=0,
)  # fmt: skip
HEADS, BASE, NO_RMS = dict(head_dim=12), dict(rope_theta=50.0), dict(rms_norm_eps=ABSENT)
LAYER_NORM = NO_RMS | dict(layer_norm_eps=1e-3)
ROUTED = dict(num_experts_per_tok=2, moe_intermediate_size=10)
WINDOWS = dict(sliding_window=5, layer_types=[SLIDING, FULL])
LATENT = dict(
    num_key_value_heads=4, q_lora_rank=7, kv_lora_rank=10, qk_nope_head_dim=6, qk_rope_head_dim=4, v_head_dim=8
)
DEEPSEEK = ROUTED | dict(
    n_routed_experts=6, n_shared_experts=1, n_group=1, topk_group=1, norm_topk_prob=True, routed_scaling_factor=1.5
)
# With few heads, many of an indexer's scores are exactly 0, and transformers breaks such ties as it pleases.
INDEXER = dict(index_n_heads=24, index_head_dim=10, index_topk=6)
YARN = dict(rope_type="yarn", rope_theta=50.0, factor=4.0, original_max_position_embeddings=8)
LLAMA3 = dict(
    rope_type="llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32
)
PLAIN = dict(rope_type="default", rope_theta=30.0)
HUNYUAN = HEADS | dict(
    rope_theta=10000.0, use_qk_norm=True, use_cla=False, attention_head_dim=12, tie_word_embeddings=True,
    rope_scaling=dict(type="dynamic", alpha=1000.0, factor=1.0, beta_fast=32, beta_slow=1, mscale=1.0),
)  # fmt: skip
MUSE = HEADS | WINDOWS | dict(
    layer_rope_theta=[30.0, 0], rope_parameters=PLAIN, qk_scale_factor=1.5, output_multiplier=0.5,
    final_logit_softcapping=4.0, post_norm_eps=1e-2,
)  # fmt: skip
GEMMA = dict(
    head_dim=8, num_hidden_layers=4, sliding_window=5, layer_types=[SLIDING, FULL] * 2, num_kv_shared_layers=2,
    final_logit_softcapping=4.0,
)  # fmt: skip

# fmt: off
CHANGES = {
    "afmoe": HEADS | BASE | ROUTED | WINDOWS | dict(
        global_attn_every_n_layers=2, num_dense_layers=1, num_experts=6, num_shared_experts=1, route_scale=1.5,
        route_norm=True, score_func="sigmoid", mup_enabled=True, n_group=1, topk_group=1, num_expert_groups=1),
    "apertus": BASE | dict(hidden_act="xielu", rope_scaling=LLAMA3, qk_norm=True, post_norm=False, mlp_bias=False),
    "cohere": BASE | LAYER_NORM | dict(logit_scale=0.5, use_qk_norm=True),
    "cohere2_moe": HEADS | BASE | dict(
        num_hidden_layers=3, first_k_dense_replace=1, prefix_dense_intermediate_size=20, sliding_window=5,
        layer_types=[FULL, SLIDING, FULL], num_experts=6, num_experts_per_tok=2, num_shared_experts=1,
        expert_selection_fn="sigmoid", norm_topk_prob=False, logit_scale=0.5),
    "ernie4_5": HEADS | BASE | dict(use_bias=False),
    "ernie4_5_moe": BASE | dict(
        moe_num_experts=6, moe_k=2, moe_intermediate_size=10, moe_num_shared_experts=2, moe_layer_start_index=1,
        moe_layer_end_index=1, moe_layer_interval=1, moe_use_aux_free=True),
    "exaone": BASE | NO_RMS | dict(
        num_hidden_layers=ABSENT, num_layers=2, layer_norm_epsilon=1e-3, activation_function="silu",
        rope_scaling=LLAMA3),
    "exaone4": HEADS | BASE | WINDOWS | dict(sliding_window_pattern="LG", rope_scaling=LLAMA3),
    "exaone_moe": HEADS | ROUTED | WINDOWS | dict(
        rope_parameters=PLAIN, num_experts=6, num_shared_experts=1, n_group=3, topk_group=2, first_k_dense_replace=1,
        routed_scaling_factor=1.5, scoring_func="sigmoid", sliding_windows=[5, 0], is_moe_layer=[False, True]),
    "gemma3n": GEMMA | dict(
        hidden_size_per_layer_input=6, vocab_size_per_layer_input=40, laurel_rank=5, altup_num_inputs=4,
        altup_active_idx=0, activation_sparsity_pattern=[0.6, 0.0, 0.6, 0.0], intermediate_size=[24] * 4,
        rope_theta=500.0, rope_local_base_freq=30.0),
    "gemma4_unified": GEMMA | dict(global_head_dim=16, attention_k_eq_v=True, num_global_key_value_heads=1),
    "glm": BASE | dict(head_dim=8, attention_bias=True, partial_rotary_factor=0.5),
    "glm5_next": LATENT | DEEPSEEK | INDEXER | dict(
        qk_rope_head_dim=0, mla_use_nope=True, index_kpool=3, layer_types=[LINEAR, "deepseek_sparse_attention"],
        first_k_dense_replace=1, mlp_layer_types=["dense", "sparse"], hc_mult=2, hc_sinkhorn_iters=3, hc_eps=1e-3,
        swiglu_limit=1.5, scoring_func="sigmoid", linear_attn_config=dict(
            num_heads=4, head_dim=6, short_conv_kernel_size=4, gate_lower_bound=-3.0, kda_layers=[0],
            full_attn_layers=[1])),
    "gpt_bigcode": dict.fromkeys(list(SIZES)[1:8], ABSENT) | dict(
        n_embd=32, n_head=4, n_layer=2, n_positions=256, multi_query=True, layer_norm_epsilon=1e-3,
        activation_function="gelu_pytorch_tanh"),
    "granite_swa": WINDOWS | dict(
        rope_parameters=PLAIN, layer_rope_theta=[70.0, 0], attention_multiplier=0.3, embedding_multiplier=2.5,
        residual_multiplier=0.7, logits_scaling=1.5),
    "hunyuan_v1_dense": HUNYUAN,
    "hunyuan_v1_moe": HUNYUAN | dict(
        num_experts=6, moe_topk=[2, 2], moe_intermediate_size=[24, 24], num_shared_expert=[1, 1],
        use_mixed_mlp_moe=True),
    "hy_v3": HEADS | ROUTED | dict(
        rope_parameters=PLAIN, num_experts=6, num_shared_experts=1, router_scaling_factor=1.5, first_k_dense_replace=1,
        route_norm=True, qk_norm=True),
    "hy_v4": LATENT | DEEPSEEK | INDEXER | dict(
        rope_parameters=PLAIN, indexer_types=["full", "shared"], mlp_layer_types=["dense", "sparse"], hc_mult=2,
        hc_magnitude=1.5, hc_eps=1e-3, swiglu_limit=1.5),
    "internlm3": HEADS | BASE | dict(qkv_bias=True, bias=True, rope_scaling=dict(rope_type="dynamic", factor=6.0)),
    "iquestcoder": HEADS | BASE | dict(clip_qkv=None, use_sliding_window=False, max_window_layers=0),
    "laguna": HEADS | ROUTED | dict(
        sliding_window=5, layer_types=[FULL, SLIDING], num_attention_heads_per_layer=[4, 6], gating="per-head",
        num_experts=6, shared_expert_intermediate_size=14, moe_routed_scaling_factor=1.5,
        mlp_layer_types=["dense", "sparse"], moe_router_logit_softcapping=2.0, rope_parameters={
            FULL: YARN | dict(partial_rotary_factor=0.5), SLIDING: PLAIN | dict(partial_rotary_factor=1.0)}),
    "lfm3": HEADS | NO_RMS | dict(
        norm_eps=1e-3, num_hidden_layers=3, layer_types=["conv", SLIDING, FULL], sliding_window=5, conv_L_cache=4,
        rope_parameters={
            SLIDING: PLAIN, FULL: dict(rope_type="proportional", rope_theta=50.0, partial_rotary_factor=0.5)}),
    "mellum": HEADS | ROUTED | WINDOWS | dict(num_experts=6, rope_parameters={FULL: YARN, SLIDING: PLAIN}),
    "minicpm3": LATENT | BASE | dict(
        v_head_dim=ABSENT, scale_emb=3, scale_depth=1.4, dim_model_base=16, rope_scaling=dict(
            type="longrope", short_factor=[1.1, 2.0], long_factor=[1.1, 2.0], original_max_position_embeddings=2048)),
    "minimax_m3_vl": HEADS | BASE | dict(
        partial_rotary_factor=0.5, rotary_dim=6, hidden_act="swigluoai", swiglu_limit=1.5, dense_intermediate_size=20,
        intermediate_size=10, shared_intermediate_size=10, n_shared_experts=1, num_local_experts=6,
        num_experts_per_tok=2, moe_layer_freq=[0, 1], scoring_func="sigmoid", routed_scaling_factor=2.0,
        sparse_attention_config=dict(
            sparse_attention_freq=[0, 1], sparse_block_size=3, sparse_index_dim=8, sparse_local_block=1,
            sparse_num_index_heads=2, sparse_topk_blocks=3, sparse_score_type="max")),
    "mistral4": LATENT | DEEPSEEK | dict(
        n_group=3, topk_group=2, first_k_dense_replace=1,
        rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3)),
    "muse_glimmer": MUSE,
    "muse_spark": MUSE | ROUTED | dict(num_local_experts=6, moe_hidden_size=14, routed_scaling_factor=1.5),
    "nemotron": HEADS | BASE | NO_RMS | dict(norm_eps=1e-3, hidden_act="relu2", partial_rotary_factor=0.5),
    "olmo": BASE | NO_RMS | dict(clip_qkv=1.0),
    "phimoe": BASE | dict(
        num_local_experts=6, num_experts_per_tok=2, router_jitter_noise=0.2, attention_bias=True, lm_head_bias=True,
        sliding_window=2048, original_max_position_embeddings=8, rope_scaling=dict(
            type="longrope", short_factor=[1.0, 1.2, 1.5, 2.0], long_factor=[1.1, 2.0, 4.0, 8.0], short_mscale=1.1,
            long_mscale=1.3, original_max_position_embeddings=8)),
    "seed_oss": HEADS | BASE | dict(attention_bias=True, attention_out_bias=False),
    "solar_open": HEADS | DEEPSEEK | dict(rope_parameters=YARN, first_k_dense_replace=0, partial_rotary_factor=1.0),
    "stablelm": BASE | LAYER_NORM | dict(
        partial_rotary_factor=0.5, use_qkv_bias=True, qk_layernorm=True, use_parallel_residual=True),
    "starcoder2": BASE | NO_RMS | dict(norm_epsilon=1e-3, sliding_window=5, use_bias=True, mlp_type="default"),
    "step3p7": HEADS | dict(
        num_key_value_heads=ABSENT, num_attention_groups=2, sliding_window=5, layer_types=[FULL, SLIDING, SLIDING],
        num_nextn_predict_layers=1, rope_theta=[50.0, 30.0, 30.0], partial_rotary_factors=[0.5, 1.0, 1.0],
        rope_scaling=LLAMA3, moe_layers_enum="1", moe_num_experts=6, moe_top_k=2, moe_intermediate_size=10,
        share_expert_dim=14, moe_router_scaling_factor=1.5, norm_expert_weight=True, moe_router_activation="sigmoid",
        swiglu_limits=[0.0, 0.8, 0.0], swiglu_limits_shared=[0.0, 1.2, 0.0], attention_other_setting=dict(
            attention_type=SLIDING, num_attention_heads=6, num_attention_groups=2, head_dim=12)),
    "youtu": LATENT | BASE | dict(rope_interleave=True, pad_token_id=None),
}
AS_RELEASED = {family: changed(SIZES, changes) for family, changes in CHANGES.items()}

# Where a release's class is not the one that transformers maps its text model to.
CLASSES = {
    "exaone": "ExaoneForCausalLM", "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    "glm5_next": "Glm5NextForConditionalGeneration", "internlm3": "InternLM3ForCausalLM",
    "iquestcoder": "IQuestCoderForCausalLM", "minimax_m3_vl": "MiniMaxM3SparseForCausalLM",
    "muse_glimmer": "MuseGlimmerForConditionalGeneration", "muse_spark": "MuseSparkForConditionalGeneration",
    "phimoe": "PhiMoEForCausalLM", "step3p7": "Step3p5ForCausalLM",
}
TOWER = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, patch_size=2)
MUSE_WRAPPER = dict(
    vision_config=TOWER | dict(pos_emb_height=2, pos_emb_width=2), out_hidden_size=32, projector_hidden_size=8)
# The families that are released only inside a multimodal wrapper: its model type, and its smallest settings.
WRAPPERS = {
    "gemma4_unified": ("gemma4_unified", dict(image_token_id=41)),
    "glm5_next": ("glm5_next", dict(vision_config=dict(
        depth=1, hidden_size=8, intermediate_size=8, num_heads=2, out_hidden_size=32, projection_intermediate_size=8,
        patch_size=2))),
    "minimax_m3_vl": ("minimax_m3_vl", dict(vision_config=TOWER | dict(hidden_size=12), projector_hidden_size=8)),
    "mistral4": ("mistral3", dict(vision_config=TOWER | dict(model_type="pixtral"), tie_word_embeddings=False)),
    "muse_glimmer": ("muse_glimmer", MUSE_WRAPPER | dict(image_token_id=41)),
    "muse_spark": ("muse_spark", MUSE_WRAPPER | dict(audio_config=dict(
        hidden_sizes=[2] * 4, depths=[1] * 4, out_hidden_size=32))),
    "step3p7": ("step3p7", dict(vision_config=TOWER | dict(image_size=8, mlp_ratio=1.0))),
}
# fmt: on
