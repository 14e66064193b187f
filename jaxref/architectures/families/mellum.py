"""Mellum 2: Qwen3's mixtures, with a window in some layers, and a rope for each type of layer."""

from jaxref.architectures import Family, Settings, parts
from jaxref.spec import Experts, Spec


def _experts(settings: Settings, layer: int) -> Experts:
    settings.expect("expert_gating_func", parts.GGUF_SOFTMAX)
    return parts.experts(settings, layer, normalise=settings.flag("norm_topk_prob", True))


def describe(settings: Settings) -> Spec:
    slides = settings.gguf and settings.given("sliding_window")
    windows = parts.windows(settings, lambda layer: slides and layer % 4 < 3)
    mixers = (
        parts.attention(settings, parts.rope_by_window(settings, each, ROPES), qk_norm="head", window=each)
        for each in windows
    )
    feed_forward = parts.dense_or_routed(
        settings, _experts, lambda at: settings.gguf and not parts.has_router(settings, at)
    )
    return parts.decoder(settings, "mellum", parts.blocks(settings, mixers, feed_forward, parts.norm(settings)))


ROPES = {parts.FULL: {"rope_theta": 5e5}, parts.SLIDING: {"rope_theta": 1e4}}
DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "sliding_window": 1024,
    "num_experts_per_tok": 8,
}
HARMLESS = "max_window_layers", "mtp_layer_types", "mtp_mlp_layer_types"
FAMILY = Family(
    "mellum", describe, ("mellum",), ("mellum",), DEFAULTS, fixed={"use_sliding_window": True}, harmless=HARMLESS
)
