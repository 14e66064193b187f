"""Llama 4: chunked attention with rope, full attention without, and experts whose input is weighted."""

from dataclasses import replace

from jaxref.architectures import Family, Names, Settings, Stored, names, parts, read_rope
from jaxref.spec import Attention, Block, Experts, FeedForward, Spec, Temperature

CHUNKED = "chunked_attention"


def _mixers(settings: Settings) -> list[Attention]:
    rope = read_rope(settings, parts.head_dim(settings), base=500000.0, pairing="neighbours")
    plain = parts.attention(settings, rope)
    if settings.gguf:
        settings.expect("sliding_window", 8192)
        unsaid = "the chunk size, the temperature, the layers without rope or the q and k norm"
        if settings.given("attention.chunk_size") and settings.given("use_qk_norm"):
            unsaid = "the temperature or the layers without rope"
        settings.note(f"GGUF does not store {unsaid}; they are those of the released models, as in llama.cpp")
        # Only Ollama writes these two.
        chunk = settings.whole("attention.chunk_size", 8192, least=0)
        normed = settings.flag("use_qk_norm", parts.expert_count(settings) != 128)
    else:
        chunk, normed = settings.optional_whole("attention_chunk_size") or 0, settings.flag("use_qk_norm", True)
    temperature = Temperature(settings.number("attn_scale", 0.1, zero=True), settings.whole("floor_scale", 8192))
    # The first release wrote the interval 4 here, which transformers read as true.
    tuned = settings.raw("attn_temperature_tuning") == 4 or settings.flag("attn_temperature_tuning", True)
    key = "no_rope_layer_interval"
    stated = settings.given(key) or settings.raw("no_rope_layers")
    settings.yields_to("nope_layer_interval", key, settings.whole(key, 4), by_default=not stated)
    has_rope = parts.layers_with_rope(settings)
    types = settings.layer_types(
        (CHUNKED, parts.FULL), lambda layer: CHUNKED if has_rope[layer] and chunk else parts.FULL
    )
    if CHUNKED in types and not chunk:
        raise settings.invalid("attention_chunk_size", "a size, since layer_types has chunked layers")
    with_rope = replace(plain, qk_norm="unit" if normed else None)
    without_rope = replace(plain, rope=None, temperature=temperature if tuned else None)
    return [
        replace(with_rope if has_rope[layer] else without_rope, chunk=chunk if kind == CHUNKED else None)
        for layer, kind in enumerate(types)
    ]


def _feed_forward(settings: Settings, layer: int) -> FeedForward | Experts:
    step, listed = settings.whole("interleave_moe_layer_step", 1), settings.wholes("moe_layers")
    dense_key = "intermediate_size" if settings.gguf else "intermediate_size_mlp"
    expert_key = "moe_intermediate_size" if settings.gguf else "intermediate_size"
    settings.ignore(dense_key)
    routed = parts.experts(settings, layer, expert_key, scoring="sigmoid", normalise=False, weigh_input=True)
    is_routed = (layer + 1) % step == 0 if listed is None else layer in listed
    return replace(routed, shared=routed.expert) if is_routed else parts.dense(settings, layer, dense_key)


def describe(settings: Settings) -> Spec:
    blocks = parts.blocks(settings, _mixers(settings), _feed_forward, parts.norm(settings))
    return parts.decoder(settings, "llama4", blocks)


def tensor_names(block: Block) -> Names:
    return names.combined(
        names.weights(router="feed_forward.router"),
        names.feed_forward("feed_forward.{}_proj.weight"),
        names.feed_forward("feed_forward.shared_expert.{}_proj.weight", "shared_"),
        names.fused_gate_up("feed_forward.experts.gate_up_proj", block, "expert_", transposed=True),
        {"expert_down": [Stored("feed_forward.experts.down_proj", transposed=True)]},
        # Quantised checkpoints have each expert apart, or stacks that are not transposed.
        names.feed_forward("feed_forward.experts.{expert}.{}_proj.weight", "expert_"),
        names.feed_forward("feed_forward.experts.{}_proj.weight", "expert_"),
        names.fused_gate_up("feed_forward.experts.gate_up_proj.weight", block, "expert_"),
    )


DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "attention_chunk_size": 8192,
    "num_experts_per_tok": 1,
}
MODEL_TYPES = ("llama4_text", "llama4")
FAMILY = Family(
    "llama4",
    describe,
    MODEL_TYPES,
    ("llama4",),
    DEFAULTS,
    tensor_names,
    wrapper_owns_head=False,
    pairs_neighbours=True,
    peft_swaps_experts=True,
)
