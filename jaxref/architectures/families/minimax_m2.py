"""MiniMax-M2: q and k normed across all heads, and sigmoid routing with a selection bias."""

from jaxref.architectures import Family, Settings, parts, read_rope
from jaxref.architectures.families import deepseek_v3, mixtral
from jaxref.spec import Block, Rope, Spec


def _rope(settings: Settings) -> Rope:
    size = parts.head_dim(settings)
    turning = settings.optional_whole("rotary_dim")
    rope = read_rope(settings, size, base=5e6, fraction=(turning or size) / size)
    if turning:
        settings.yields_to("rotary_dim", "partial_rotary_factor's share of a head", rope.dims)
    return rope


def describe(settings: Settings) -> Spec:
    settings.ignore("use_mtp", "num_mtp_modules", "mtp_transformer_layers", "mlp_intermediate_size", "shared_moe_mode")
    for part in ("full_attention", "linear_attention", "mlp"):
        settings.expect(f"layernorm_{part}_beta", 1)
    settings.expect("attn_type_list", [1] * len(settings.layers))
    settings.expect("shared_intermediate_size", 0)
    settings.expect("scoring_func", "sigmoid")
    settings.expect("expert_gating_func", deepseek_v3.GGUF_SIGMOID)
    settings.expect("use_routing_bias", True)
    settings.expect("use_qk_norm", True)
    settings.expect("qk_norm_type", "per_layer")
    mixer, norm = parts.attention(settings, _rope(settings), qk_norm="projection"), parts.norm(settings)
    size_key = "moe_intermediate_size" if settings.gguf else "intermediate_size"
    experts = (parts.experts(settings, at, size_key, scoring="sigmoid", selection_bias=True) for at in settings.layers)
    return parts.decoder(settings, "minimax_m2", (Block(mixer, routed, norm) for routed in experts))


DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 196608,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 8,
}
FAMILY = Family("minimax_m2", describe, ("minimax_m2",), ("minimax-m2",), DEFAULTS, mixtral.tensor_names)
