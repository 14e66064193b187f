"""Step 3.5 and 3.7: a gate on each head, heads and rope by type of layer, and limits on the feed-forward by layer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jaxref.architectures import Family, Names, Settings, names, parts, read_rope
from jaxref.architectures.rope_settings import merged_rope, rope_of_type
from jaxref.spec import Attention, Block, Experts, FeedForward, HeadGate, Rope, Spec, TableScaling


def _by_type(settings: Settings, key: str, slides: list[bool], sliding: bool) -> float | None:
    """A release lists some of rope's numbers by layer, and transformers reads the first of each type."""
    own = [value for value, flag in zip(settings.layer_numbers(key) or (), slides, strict=False) if flag == sliding]
    if len(set(own)) > 1:
        settings.dispute(key, "takes the first entry for each type of layer")
    return own[0] if own else None


def _rope(settings: Settings, slides: list[bool], sliding: bool) -> Rope:
    size, kind = settings.whole("head_dim", most=parts.WIDEST_HEAD), parts.SLIDING if sliding else parts.FULL
    if settings.gguf:
        rope = rope_of_type(settings, kind, size, ROPES)
        # llama.cpp turns half of a full layer's head, and pads its table for a whole one.
        padded = TableScaling((1.0,) * (rope.dims // 2)) if isinstance(rope.scaling, TableScaling) else rope.scaling
        return rope if sliding else replace(rope, dims=rope.dims // 4 * 2, scaling=padded)
    if settings.given("rope_parameters"):
        return rope_of_type(settings, kind, size, ROPES, 1.0)
    listed = {
        "rope_theta": _by_type(settings, "rope_theta", slides, sliding),
        "partial_rotary_factor": _by_type(settings, "partial_rotary_factors", slides, sliding),
    }
    scaling = settings.section("rope_scaling")
    parameters = merged_rope(
        settings, ("", listed), ("rope_scaling.", {} if sliding else scaling), prefix="rope_scaling."
    )
    return read_rope(settings, size, fraction=1.0, parameters=parameters)


def _sliding_heads(settings: Settings) -> int:
    other = settings.within("attention_other_setting")
    other.expect("attention_type", parts.SLIDING)
    other.expect("num_attention_groups", settings.whole("num_key_value_heads"))
    for key in ("head_dim", "true_head_dim"):
        other.expect(key, settings.whole("head_dim"))
    return settings.whole(
        "num_sliding_attention_heads", other.whole("num_attention_heads", settings.whole("num_attention_heads"))
    )


def _mixers(settings: Settings) -> Iterator[Attention]:
    windows = parts.windows(settings, lambda layer: False)
    for layer, window in enumerate(windows):
        heads, key_heads = (settings.of_layer(key, layer) for key in ("num_attention_heads", "num_key_value_heads"))
        if not settings.gguf:
            sliding_heads, listed = _sliding_heads(settings), settings.for_layer(layer)
            heads = listed.whole("num_attention_heads", heads) if listed else sliding_heads if window else heads
        rope = _rope(settings, [bool(each) for each in windows], bool(window))
        own = settings.replacing(num_attention_heads=heads, num_key_value_heads=key_heads)
        mixer = parts.attention(own, rope, window=window, qk_norm="head", gate=HeadGate("head"))
        yield replace(mixer, scale=settings.number("query_pre_attn_scalar", mixer.head_dim) ** -0.5)


def _limited(settings: Settings, key: str, layer: int) -> dict[str, Any]:
    limits = settings.layer_numbers(key)
    return {"limit": limits[layer], "limits_activated": True} if limits and limits[layer] else {}


def _dense(settings: Settings, layer: int) -> FeedForward:
    return replace(parts.dense(settings, layer), **_limited(settings, "swiglu_limits_shared", layer))


def _experts(settings: Settings, layer: int) -> Experts:
    features = {"bias": parts.has(settings, "mlp_bias", "ffn_up_shexp.bias")} | _limited(
        settings, "swiglu_limits_shared", layer
    )
    routed = parts.with_shared(
        settings, layer, parts.sigmoid_experts(settings, layer), settings.optional_whole("share_expert_dim"), **features
    )
    settings.expect("n_routed_experts", routed.count)  # transformers knows no num_experts here
    return replace(routed, expert=replace(routed.expert, **_limited(settings, "swiglu_limits", layer)))


def _is_routed(settings: Settings) -> list[bool]:
    if settings.gguf:
        settings.ignore("moe_every_n_layers")
        return [parts.has_router(settings, layer) for layer in settings.layers]
    flags = settings.layer_flags("moe_layer_freq")
    if (listed := settings.raw("moe_layers_enum")) is None:
        return flags or [layer >= 3 for layer in settings.layers]
    numbers = {str(each).strip() for each in (listed if isinstance(listed, list) else str(listed).split(","))} - {""}
    if not all(each.isdecimal() and str(int(each[:9])) == each for each in numbers):
        raise settings.invalid("moe_layers_enum", "the numbers of layers, with commas between them")
    return [str(layer) in numbers for layer in settings.layers]


def describe(settings: Settings) -> Spec:
    is_routed = _is_routed(settings)
    feed_forward = parts.dense_or_routed(settings, _experts, lambda layer: not is_routed[layer], _dense)
    blocks = parts.blocks(settings, _mixers(settings), feed_forward, parts.norm(settings, zero_centred=True))
    return parts.decoder(settings, "step3p7", blocks)


def tensor_names(block: Block) -> Names:
    return names.combined(
        names.weights(output_gate="self_attn.g_proj", router="moe.gate") | {"selection_bias": ["moe.router_bias"]},
        names.feed_forward("moe.{}_proj.weight", "expert_"),
        names.feed_forward("share_expert.{}_proj.weight", "shared_"),
    )


ROPES = {parts.FULL: {"rope_theta": 1e4}, parts.SLIDING: {"rope_theta": 1e4}}
DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 128000,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_experts_per_tok": 8,
    "share_expert_dim": 1280,
    "n_routed_experts": 288,
}
SPELLINGS = {
    "num_key_value_heads": "num_attention_groups",
    "n_routed_experts": "moe_num_experts",
    "num_experts_per_tok": "moe_top_k",
    "share_expert_dim": "share_expert_dims",
    "routed_scaling_factor": "moe_router_scaling_factor",
    "norm_topk_prob": "norm_expert_weight",
    "scoring_func": "moe_router_activation",
}
FIXED = {
    **dict.fromkeys(("gating", "use_head_wise_attn_gate", "use_qk_norm", "use_moe", "use_moe_router_bias"), True),
    "zero_centered": True,
    "sink": False,
    "use_mfa": False,
    "att_impl_type": "GQA",
    "hidden_act": "silu",
    "moe_every_n_layer": 1,
    "moe_layer_offset": 0,
    "use_rope_layers": [],
    "yarn_only_types": [parts.FULL],
}
FAMILY = Family(
    "step3p7",
    describe,
    ("step3p5", "step3p7"),
    ("step35",),
    DEFAULTS,
    tensor_names,
    spellings=SPELLINGS,
    fixed=FIXED,
    harmless=("need_fp32_gate", "mtp_layer_types", "mtp_mlp_layer_types"),
    text_type="step3p5",
)
