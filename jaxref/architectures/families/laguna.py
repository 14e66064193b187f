"""Laguna: a softplus gate on attention, a count of heads for each layer, and sigmoid experts."""

from jaxref.architectures import Family, Names, Settings, names, parts
from jaxref.spec import Attention, Block, Experts, FeedForward, HeadGate, Spec


def _mixer(settings: Settings, layer: int, window: int | None) -> Attention:
    heads = settings.of_layer(HEADS if settings.given(HEADS) else "num_attention_heads", layer)
    if settings.gguf:
        stored = settings.tensors.get(f"blk.{layer}.attn_gate.weight")
        by_head = not stored or stored.shape[:1] == (heads,)
    else:
        by_head = settings.choice("gating", (True, "per-head", "per-element", False), True) in (True, "per-head")
        settings.expect("gating_types", ["per_head" if by_head else "per_element"] * len(settings.layers))
    own = settings.replacing(num_attention_heads=heads)
    rope, gate = parts.rope_by_window(own, window, ROPES, 1.0), HeadGate("head" if by_head else "channel", "softplus")
    return parts.attention(own, rope, window=window, qk_norm="head", gate=gate)


def _experts(settings: Settings, layer: int) -> Experts:
    routed = parts.sigmoid_experts(
        settings, layer, router_softcap=settings.optional_number("moe_router_logit_softcapping")
    )
    return parts.with_shared(settings, layer, routed, settings.optional_whole("shared_expert_intermediate_size"))


def describe(settings: Settings) -> Spec:
    slides = settings.gguf and settings.given("sliding_window")
    if slides and not settings.given(parts.WINDOW_PATTERN):
        settings.note("GGUF does not say which layers slide; three in four do, after a full one, as in llama.cpp")
    mixers = [_mixer(settings, *each) for each in enumerate(parts.windows(settings, lambda at: slides and at % 4 > 0))]
    feed_forward = parts.dense_or_routed(settings, _experts, None if settings.gguf else lambda layer: layer == 0)
    blocks = parts.blocks(settings, mixers, feed_forward, parts.norm(settings))
    settings.expect(
        "mlp_only_layers", [at for at, block in enumerate(blocks) if isinstance(block.feed_forward, FeedForward)]
    )
    return parts.decoder(settings, "laguna", blocks)


def tensor_names(block: Block) -> Names:
    own: Names = names.weights(output_gate="self_attn.g_proj") | {
        "selection_bias": ["mlp.experts.e_score_correction_bias"]
    }
    return own | names.feed_forward("mlp.shared_expert.{}_proj.weight", "shared_")


HEADS = "num_attention_heads_per_layer"
ROPES = {parts.FULL: {"rope_theta": 5e5, "partial_rotary_factor": 0.5}, parts.SLIDING: {"rope_theta": 1e4}}
DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "sliding_window": 512,
    "num_experts_per_tok": 8,
    "shared_expert_intermediate_size": 512,
}
FAMILY = Family(
    "laguna",
    describe,
    ("laguna",),
    ("laguna",),
    DEFAULTS,
    tensor_names,
    spellings={"routed_scaling_factor": "moe_routed_scaling_factor"},
    fixed={"moe_apply_router_weight_on_input": False, "decoder_sparse_step": 1, "qkv_bias": False},
    harmless=("partial_rotary_factor",),  # each type of layer states its own
)
