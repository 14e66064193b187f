"""Qwen3.5: gated-delta layers, with gated attention in every few."""

from dataclasses import replace

from jaxref.architectures import DraftLayers, Family, Settings, parts, read_rope
from jaxref.architectures.settings import MOST_LAYERS
from jaxref.spec import Attention, Block, GatedDelta, HeadGate, Spec

LINEAR = "linear_attention"
MOST_TAPS = 64
REORDERED = "ssm.v_head_reordered"


def gated_delta(settings: Settings, *, tiled_in_gguf: bool = True) -> GatedDelta:
    """For most families, GGUF's converter reorders the value heads. Ollama's says whether it did."""
    tiled = settings.gguf and settings.flag(REORDERED, tiled_in_gguf)
    if tiled and not settings.block_tensors.isdisjoint(("ssm_ba.weight", "ssm_in.weight")):
        raise settings.invalid(REORDERED, "false, since the file has Qwen3-Next's fused tensors")
    key_heads, value_heads = settings.whole("linear_num_key_heads"), settings.whole("linear_num_value_heads")
    if value_heads % key_heads:
        raise settings.invalid("linear_num_value_heads", f"a multiple of the {key_heads} key heads")
    if settings.gguf and settings.whole("ssm.inner_size") % value_heads:
        raise settings.invalid("ssm.inner_size", f"a multiple of the {value_heads} value heads")
    size = settings.whole("ssm.inner_size") // value_heads if settings.gguf else settings.whole("linear_value_head_dim")
    key_dim, taps = settings.whole("linear_key_head_dim"), settings.whole("linear_conv_kernel_dim", most=MOST_TAPS)
    delta = GatedDelta(key_heads, value_heads, key_dim, size, taps, parts.activation(settings))
    # GGUF stores -exp(A_log).
    return replace(delta, head_order="tiled" if tiled else "grouped", log_decay_rate=not settings.gguf)


def gated_attention(settings: Settings, fraction: float = 0.25) -> Attention:
    rope = read_rope(settings, parts.head_dim(settings), fraction=fraction)
    mixer = parts.attention(settings, rope, qk_norm="head")
    return replace(mixer, gate=HeadGate("channel", bias=mixer.qkv_bias, with_queries=True))


def draft_layers(feed_forward: parts.OfLayer, unstated: int = 0) -> DraftLayers:
    """They have full attention. A config's lists of layers count them from 0, and a GGUF's tensors do not."""

    def block(settings: Settings, layer: int) -> Block:
        settings.expect("mtp_use_dedicated_embeddings", False)
        settings.expect("mtp_layer_types", [parts.FULL] * max(declared(settings), 1))
        own = feed_forward(settings, layer if settings.gguf else layer - len(settings.layers))
        return Block(gated_attention(settings), own, parts.norm(settings, zero_centred=True))

    def declared(settings: Settings) -> int:
        return settings.whole("mtp_num_hidden_layers", settings.draft_layers or unstated, least=0, most=MOST_LAYERS)

    return DraftLayers(block, "mtp", declared)


def mixers(
    settings: Settings, delta: GatedDelta, attention_types: tuple[str, ...] = (parts.FULL,), fraction: float = 0.25
) -> list[GatedDelta | Attention]:
    """`fraction` is the default part of a head that rope turns."""
    settings.ignore("mamba_ssm_dtype", "mtp", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    settings.ignore("mtp_layer_types")
    settings.expect("attn_output_gate", True)
    settings.expect("use_sliding_window", False)
    attention, interval = gated_attention(settings, fraction), settings.whole("full_attention_interval", 4)
    if recurrent := settings.layer_flags("attention.recurrent_layers"):
        return [delta if flag else attention for flag in recurrent]
    types = settings.layer_types(
        (LINEAR, *attention_types), lambda layer: LINEAR if (layer + 1) % interval else parts.FULL
    )
    return [delta if kind == LINEAR else attention for kind in types]


def describe(settings: Settings) -> Spec:
    settings.expect("mlp_only_layers", [])
    settings.expect("output_gate_type", "silu", "swish")
    norm = parts.norm(settings, zero_centred=True)
    blocks = parts.blocks(settings, mixers(settings, gated_delta(settings)), parts.dense, norm)
    return parts.decoder(settings, "qwen3_5", blocks)


DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "num_key_value_heads": 2,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
FAMILY = Family(
    "qwen3_5",
    describe,
    ("qwen3_5_text", "qwen3_5"),
    ("qwen35",),
    DEFAULTS | {"num_key_value_heads": 4},
    drafts=draft_layers(parts.dense),
)
