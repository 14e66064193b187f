"""LFM3: LFM2 with windows, a gate on each head, and norms on both sides of each layer."""

from jaxref.architectures import Family, Names, Settings, names, parts
from jaxref.architectures.families import lfm2
from jaxref.layers.declaration import Layer
from jaxref.spec import Attention, Block, HeadGate, Spec


def _layer_types(settings: Settings) -> list[str]:
    if not settings.gguf:
        usual = {0: parts.SLIDING, 2: parts.FULL}
        return settings.layer_types(
            (lfm2.CONVOLUTION, *ROPES), lambda at: usual.get(at % 4 if at else 1, lfm2.CONVOLUTION)
        )
    convolves, windows = (
        settings.layer_flags("attention.recurrent_layers"),
        parts.windows(settings, lambda layer: False),
    )
    return [
        lfm2.CONVOLUTION if convolves and convolves[at] else parts.SLIDING if each else parts.FULL
        for at, each in enumerate(windows)
    ]


def _attention(settings: Settings, window: int | None) -> Attention:
    gate = HeadGate("head") if parts.has(settings, "use_attention_gate", "attn_gate.weight") else None
    rope = parts.rope_by_window(settings, window, ROPES)
    return parts.attention(settings, rope, window=window, qk_norm="head", gate=gate)


def describe(settings: Settings) -> Spec:
    types, norm = _layer_types(settings), parts.norm(settings)
    by_type: dict[str, Layer] = {lfm2.CONVOLUTION: lfm2.short_convolution(settings)}
    settings.ignore("sliding_window")
    if parts.SLIDING in types:
        by_type[parts.SLIDING] = _attention(settings, settings.whole("sliding_window"))
    if parts.FULL in types or parts.SLIDING not in types:  # in any case, the keys of attention must be read
        by_type[parts.FULL] = _attention(settings, None)
    mixers = (by_type[kind] for kind in types)
    after = norm if parts.has(settings, "use_sandwich_norm", "post_ffw_norm.weight") else None
    return parts.decoder(settings, "lfm3", parts.blocks(settings, mixers, parts.dense, norm, output_norm=after))


def tensor_names(block: Block) -> Names:
    usual = names.weights(output="self_attn.o_proj", query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
    own = names.weights(mixer_output_norm="post_operator_norm", ffn_output_norm="post_ffn_norm")
    own["output_gate"] = ["self_attn.gate_proj.weight", "self_attn.g_proj.weight"]
    return lfm2.tensor_names(block) | own | (usual if isinstance(block.mixer, Attention) else {})


ROPES = {
    parts.SLIDING: {"rope_theta": 1e4},
    parts.FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
}
DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 128000,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "sliding_window": 256,
    "conv_L_cache": 7,
    "use_sandwich_norm": True,
    "use_attention_gate": True,
    "tie_word_embeddings": True,
}
FAMILY = Family(
    "lfm3",
    describe,
    ("lfm3", "lfm3_vl"),
    ("lfm3",),
    DEFAULTS,
    tensor_names,
    lfm2.gguf_names,
    wrapper_ties_head=True,
    frame=lfm2.FRAME,
    spellings={"rms_norm_eps": "norm_eps"},
    fixed={"hidden_act": "silu", "mlp_bias": False},
)
