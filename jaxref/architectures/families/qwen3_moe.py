"""Qwen3's mixtures of experts."""

from functools import partial

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import qwen2, qwen2_moe
from jaxref.spec import Block, Spec


def describe(settings: Settings) -> Spec:
    # Unlike the dense model, this one slides in every layer or in none.
    settings.ignore("max_window_layers", "sliding_window")
    window = settings.optional_whole("sliding_window") if settings.flag("use_sliding_window") else None
    settings.layer_types([kind := parts.SLIDING if window else parts.FULL], lambda layer: kind)
    settings.expect("shared_expert_intermediate_size", 0)
    settings.expect("use_qk_norm", True)
    settings.expect("qkv_bias", False)
    qwen2.limit_dual_chunks(settings)
    if settings.gguf and not settings.given("norm_topk_prob"):
        settings.note("GGUF does not say whether routing weights are renormalised; they are, as in llama.cpp")
    mixer, norm = parts.attention(settings, qk_norm="head", window=window), parts.norm(settings)
    routed = partial(qwen2_moe.feed_forward, shared=False, normalise=settings.gguf)
    blocks = (Block(mixer, routed(settings, layer), norm) for layer in settings.layers)
    return parts.decoder(settings, "qwen3_moe", blocks)


DEFAULTS = qwen2.DEFAULTS | {"num_key_value_heads": 4, "num_experts_per_tok": 8}
FAMILY = Family("qwen3_moe", describe, ("qwen3_moe",), ("qwen3moe",), DEFAULTS)
