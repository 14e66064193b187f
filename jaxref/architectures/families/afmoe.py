"""Arcee's Trinity: norms on both sides of each layer, gated attention, and rope in the sliding layers only."""

from jaxref.architectures import Family, Names, Settings, names, parts
from jaxref.spec import Experts, HeadGate, Spec


def _experts(settings: Settings, layer: int) -> Experts:
    return parts.with_shared(settings, layer, parts.sigmoid_experts(settings, layer))


def describe(settings: Settings) -> Spec:
    mixer, norm = parts.attention(settings, qk_norm="head", gate=HeadGate("channel")), parts.norm(settings)
    if settings.gguf:
        settings.note("GGUF does not say which layers slide, or that the embedding is scaled; it is as in llama.cpp")
    mixers = parts.rope_in_windows(
        mixer, parts.alternating_windows(settings, settings.whole("global_attn_every_n_layers", 4))
    )
    blocks = parts.blocks(settings, mixers, parts.dense_or_routed(settings, _experts), norm, output_norm=norm)
    scaled = settings.flag("mup_enabled", settings.gguf)
    return parts.decoder(settings, "afmoe", blocks, settings.whole("hidden_size") ** 0.5 if scaled else 1.0)


ROUTER_NAMES: Names = names.weights(router="mlp.router.gate") | {"selection_bias": ["mlp.expert_bias"]}
DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 16384,
    "head_dim": 128,
    "sliding_window": 1024,
    "num_experts_per_tok": 6,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
}
SPELLINGS = {
    "first_k_dense_replace": "num_dense_layers",
    "n_shared_experts": "num_shared_experts",
    "routed_scaling_factor": "route_scale",
    "norm_topk_prob": "route_norm",
    "scoring_func": "score_func",
}
FAMILY = Family(
    "afmoe",
    describe,
    ("afmoe",),
    ("afmoe",),
    DEFAULTS,
    lambda block: ROUTER_NAMES | names.weights(ffn_norm="pre_mlp_layernorm", ffn_output_norm="post_mlp_layernorm"),
    spellings=SPELLINGS,
    fixed={"num_expert_groups": 1, "num_limited_groups": 1},
    harmless=("load_balance_coeff",),
)
