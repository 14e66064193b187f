"""Qwen2's mixtures of experts, with a gated shared expert."""

from dataclasses import replace
from functools import partial

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import qwen2
from jaxref.spec import Experts, FeedForward, Spec


def feed_forward(
    settings: Settings, layer: int, *, shared: bool = True, normalise: bool = True
) -> FeedForward | Experts:
    """`normalise` is the default of `norm_topk_prob`, and what llama.cpp does for the family."""
    step, dense_layers = settings.whole("decoder_sparse_step", 1), settings.wholes("mlp_only_layers") or []
    routed = parts.experts(settings, layer, normalise=settings.flag("norm_topk_prob", normalise))
    if shared:
        size = settings.of_layer("shared_expert_intermediate_size", layer, "ffn_down_shexp.weight")
        routed = replace(routed, shared=replace(routed.expert, hidden=size), shared_gate=True)
    settings.ignore("intermediate_size")
    return parts.dense(settings, layer) if layer in dense_layers or (layer + 1) % step else routed


def describe(settings: Settings) -> Spec:
    qkv_bias = parts.has(settings, "qkv_bias", *parts.QKV_BIASES)
    mixer = parts.attention(settings, qkv_bias=qkv_bias, output_bias=False)
    mixers = qwen2.windowed(settings, mixer, lambda layer, limit: layer % 2 == 0 and layer < limit)
    if settings.gguf and not settings.given("norm_topk_prob"):
        settings.note("GGUF does not say whether routing weights are renormalised; they are not, as in llama.cpp")
    blocks = parts.blocks(settings, mixers, partial(feed_forward, normalise=False), parts.norm(settings))
    return parts.decoder(settings, "qwen2_moe", blocks)


DEFAULTS = qwen2.DEFAULTS | {"qkv_bias": True, "num_key_value_heads": 16, "num_experts_per_tok": 4}
FAMILY = Family("qwen2_moe", describe, ("qwen2_moe",), ("qwen2moe",), DEFAULTS)
