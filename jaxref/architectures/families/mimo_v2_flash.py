"""MiMo-V2-Flash: narrow, scaled values. Its sliding layers have sinks, and twice the key heads."""

from dataclasses import replace

from jaxref.architectures import Family, Names, Settings, parts
from jaxref.architectures.families import deepseek_v3
from jaxref.architectures.rope_settings import read_rope, section_of_rope
from jaxref.layers.declaration import Layer
from jaxref.spec import Attention, Block, Rope, Spec

FRACTION = 0.334  # of a head that turns
ROPES = {parts.FULL: {"rope_theta": 5e6}, parts.SLIDING: {"rope_theta": 1e4}}
# Some of the release's own keys, and those that transformers reads for the same settings.
READ_INSTEAD = {
    "hybrid_layer_pattern": "layer_types",
    "moe_layer_freq": "mlp_layer_types",
    "layernorm_epsilon": "rms_norm_eps",
    **dict.fromkeys(("rope_theta", "swa_rope_theta", "partial_rotary_factor"), "rope_parameters"),
}


def _ropes(settings: Settings, size: int) -> tuple[Rope, Rope]:
    """Those of the full layers and of the sliding ones."""
    if settings.gguf:
        full = read_rope(settings, size)
        return full, Rope(full.dims, settings.number("rope.freq_base_swa", 1e4))
    sections = [section_of_rope(settings, kind, ROPES) for kind in (parts.FULL, parts.SLIDING)]
    for section in sections:
        section.number("rope_theta")
        if any(each.raw("rope_type") not in (None, "default") for each in sections):
            section.number("partial_rotary_factor")  # a scaled rope has another default
    full, sliding = (read_rope(settings, size, fraction=FRACTION, parameters=section) for section in sections)
    return full, sliding


def _mixers(settings: Settings) -> list[Attention]:
    heads, size = (settings.whole(key, most=parts.MOST_HEADS) for key in ("num_attention_heads", "head_dim"))
    value_dim = settings.whole("attention.value_length" if settings.gguf else "v_head_dim", most=parts.WIDEST_HEAD)
    (full, sliding), bias = _ropes(settings, size), parts.has(settings, "attention_bias", *parts.QKV_BIASES)
    value_scale = settings.number("attention_value_scale", 1.0)
    if settings.gguf:
        windows = parts.alternating_windows(settings, 6)
    else:
        window = settings.whole("sliding_window")
        if settings.given("sliding_window_size"):
            window = settings.whole("sliding_window_size") + 1
            settings.note(f"a query sees sliding_window_size + 1 keys, {window}, as in transformers")
        types = settings.layer_types(ROPES, lambda at: parts.SLIDING if at and (at + 1) % 6 else parts.FULL)
        windows = [window if kind == parts.SLIDING else None for kind in types]

    def mixer(layer: int, window: int | None) -> Attention:
        key_heads = settings.of_layer("num_key_value_heads", layer) * (2 if window and not settings.gguf else 1)
        if heads % key_heads:
            raise settings.invalid("num_key_value_heads", f"such that the key heads of layer {layer} divide {heads}")
        sinks = f"blk.{layer}.attn_sinks.weight" in settings.tensors if settings.gguf else bool(window)
        plain = Attention(heads, key_heads, size, size**-0.5, sliding if window else full, window, sinks=sinks)
        return replace(plain, qkv_bias=bias, value_dim=value_dim, value_scale=value_scale)

    return [mixer(layer, window) for layer, window in enumerate(windows)]


def _note_publishers_keys(settings: Settings, mixers: list[Attention], routed: list[bool]) -> None:
    """The release spells its settings for its own code. transformers reads none of these."""
    applied: dict[str, object] = {
        "hybrid_layer_pattern": [int(bool(mixer.window)) for mixer in mixers],
        "moe_layer_freq": list(map(int, routed)),
        "layernorm_epsilon": parts.norm(settings).epsilon,
        "add_full_attention_sink_bias": False,
        "add_swa_attention_sink_bias": True,
        "swa_num_attention_heads": mixers[0].heads,
        "swa_num_key_value_heads": 2 * settings.whole("num_key_value_heads"),
        "swa_head_dim": mixers[0].head_dim,
        "swa_v_head_dim": mixers[0].value_dim,
    }
    full, sliding = _ropes(settings, mixers[0].head_dim)
    applied |= {"rope_theta": full.base, "swa_rope_theta": sliding.base}
    if int(settings.number("partial_rotary_factor", FRACTION) * mixers[0].head_dim) != full.dims:
        applied["partial_rotary_factor"] = full.dims / mixers[0].head_dim
    for key, value in applied.items():
        if key in READ_INSTEAD and settings.given(READ_INSTEAD[key]):
            settings.yields_to(key, "what transformers takes in its place", value)
        else:
            settings.yields_to(key, READ_INSTEAD.get(key, "a setting of its own"), value, by_default=True)
    settings.ignore("attention_chunk_size")


def describe(settings: Settings) -> Spec:
    settings.expect("n_shared_experts", 0)
    settings.ignore("intermediate_size")
    mixers = _mixers(settings)
    if settings.gguf:
        routed = [f"blk.{layer}.ffn_gate_inp.weight" in settings.tensors for layer in settings.layers]
        settings.expect("expert_gating_func", deepseek_v3.GGUF_SIGMOID)
    else:
        types = settings.layer_types(("dense", "sparse"), lambda at: "sparse" if at else "dense", "mlp_layer_types")
        routed = [kind == "sparse" for kind in types]
        _note_publishers_keys(settings, mixers, routed)

    def feed_forward(settings: Settings, layer: int) -> Layer:
        experts = deepseek_v3.biased_experts(settings, layer, deepseek_v3.GGUF_SIGMOID)
        experts = replace(experts, normalise=settings.flag("norm_topk_prob", True))
        return experts if routed[layer] else parts.dense(settings, layer)

    return parts.decoder(settings, "mimo_v2_flash", parts.blocks(settings, mixers, feed_forward, parts.norm(settings)))


def tensor_names(block: Block) -> Names:
    return {"sinks": ["self_attn.attention_sink_bias"]}


DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 4,
    "head_dim": 192,
    "v_head_dim": 128,
    "sliding_window": 129,
    "attention_value_scale": 0.707,
    "num_experts_per_tok": 8,
}
FAMILY = Family("mimo_v2_flash", describe, ("mimo_v2_flash",), ("mimo2",), DEFAULTS, tensor_names)
