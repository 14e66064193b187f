"""Hy3: norms of q and k, and sigmoid experts beside a shared one."""

from jaxref.architectures import Family, Names, Settings, names, parts
from jaxref.architectures.families import afmoe, llama
from jaxref.spec import Block, Experts, Spec


def _experts(settings: Settings, layer: int) -> Experts:
    bias = parts.has(settings, "mlp_bias", "ffn_up_shexp.bias")
    return parts.with_shared(settings, layer, parts.sigmoid_experts(settings, layer), bias=bias)


def describe(settings: Settings) -> Spec:
    settings.repeat_of("moe_intermediate_size", "expert_hidden_dim")
    mixer = parts.attention(settings, parts.rope(settings, 11158840.0), qk_norm="head")
    feed_forward = parts.dense_or_routed(
        settings, _experts, lambda at: not parts.has_router(settings, at) if settings.gguf else at == 0
    )
    return llama.decoder(settings, "hy_v3", mixer, feed_forward)


def tensor_names(block: Block) -> Names:
    return afmoe.ROUTER_NAMES | names.feed_forward("mlp.shared_mlp.{}_proj.weight", "shared_")


DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.826,
}
FAMILY = Family(
    "hy_v3",
    describe,
    ("hy_v3",),
    ("hy_v3",),
    DEFAULTS,
    tensor_names,
    lambda block: {"selection_bias": ["exp_probs_b"]},
    spellings={
        "n_shared_experts": "num_shared_experts",
        "routed_scaling_factor": "router_scaling_factor",
        "norm_topk_prob": "route_norm",
    },
    fixed=dict.fromkeys(("qk_norm", "moe_router_use_sigmoid", "moe_router_enable_expert_bias"), True),
    harmless=("enable_moe_fp32_combine", "enable_attention_fp32_softmax", "enable_lm_head_fp32"),
)
