"""Cohere's mixtures: Command A with experts, which may be averaged with a shared one."""

from dataclasses import replace

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import cohere2, deepseek_v3
from jaxref.spec import Experts, FeedForward, Spec


def _experts(settings: Settings, layer: int) -> Experts:
    if settings.gguf:
        sigmoid = (
            settings.choice("expert_gating_func", deepseek_v3.GGUF_SCORINGS, parts.GGUF_SIGMOID) == parts.GGUF_SIGMOID
        )
    else:
        sigmoid = settings.choice("expert_selection_fn", ("softmax", "sigmoid"), "softmax") == "sigmoid"
    # transformers takes the softmax of the chosen logits alone.
    normalise = settings.flag("norm_topk_prob", not settings.gguf) or not (sigmoid or settings.gguf)
    routed = parts.experts(
        settings, layer, "moe_intermediate_size" if settings.gguf else "intermediate_size", normalise=normalise
    )
    routed = parts.with_shared(settings, layer, replace(routed, scoring="sigmoid" if sigmoid else "softmax"))
    averaged = settings.choice("shared_expert_combination_strategy", ("average", "sum"), "average") == "average"
    if routed.shared and averaged:
        return replace(routed, scale=0.5, shared=replace(routed.shared, multipliers=(1.0, 0.5)))
    return routed


def _dense(settings: Settings, layer: int) -> FeedForward:
    return parts.dense(settings, layer, DENSE_WIDTH if settings.given(DENSE_WIDTH) else "intermediate_size")


def describe(settings: Settings) -> Spec:
    leading, feed_forward = (
        settings.whole("first_k_dense_replace", 0, least=0),
        parts.dense_or_routed(settings, _experts, plain=_dense),
    )
    first_period, period = (
        settings.whole("prefix_dense_sliding_window_pattern", 1),
        settings.whole("sliding_window_pattern", 4),
    )
    windows = parts.windows(
        settings, lambda at: bool((at + 1) % first_period if at < leading else (at - leading + 1) % period)
    )
    mixer = parts.attention(settings, parts.rope(settings, pairing="neighbours"))
    mixers = (
        replace(each, rope=mixer.rope)
        if first_period == 1 and isinstance(feed_forward(settings, layer), FeedForward)
        else each
        for layer, each in enumerate(parts.rope_in_windows(mixer, windows))
    )
    settings.ignore("layer_norm_eps", DENSE_WIDTH)
    norm = parts.norm(settings) if settings.given("rms_norm_eps") else parts.layer_norm(settings, bias=False)
    return cohere2.decoder(settings, "cohere2_moe", mixers, feed_forward, norm)


DENSE_WIDTH = "prefix_dense_intermediate_size"
FAMILY = Family(
    "cohere2_moe",
    describe,
    ("cohere2_moe",),
    ("cohere2moe",),
    cohere2.DEFAULTS | {"head_dim": 128, "num_experts_per_tok": 2},
    spellings={"n_shared_experts": "num_shared_experts"},
    pairs_neighbours=True,
    fixed=cohere2.FIXED,
    harmless=cohere2.HARMLESS,
)
