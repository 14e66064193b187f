"""LFM2: gated short convolutions, with attention in every few layers."""

from collections.abc import Mapping
from typing import Any

from jaxref.architectures import Family, Frame, Names, Settings, Stored, names, parts, read_rope
from jaxref.architectures.families.qwen3_5 import MOST_TAPS
from jaxref.spec import Block, FeedForward, Norm, ShortConvolution, Spec

CONVOLUTION = "conv"
MATRICES = {"gate": "w1", "up": "w3", "down": "w2"}


def _pass_over_idle_keys(settings: Settings) -> None:
    settings.ignore("block_mlp_init_scale", "block_out_init_scale", "block_use_xavier_init", "conv_use_xavier_init")
    for key in ("block_use_swiglu", "use_pos_enc"):
        settings.expect(key, True)
    for key in ("attention_bias", "mlp_bias"):
        settings.expect(key, False)
    settings.expect("hidden_act", "silu")
    settings.repeat_of("hidden_size", "block_dim", "conv_dim", "conv_dim_out")
    settings.repeat_of("num_attention_heads", "num_heads")
    settings.repeat_of("norm_eps", "block_norm_eps")


def short_convolution(settings: Settings) -> ShortConvolution:
    taps = settings.whole("shortconv.l_cache" if settings.gguf else "conv_L_cache", most=MOST_TAPS)
    return ShortConvolution(taps, parts.has(settings, "conv_bias", "shortconv.conv.bias"))


def blocks(settings: Settings, feed_forward: parts.OfLayer) -> list[Block]:
    attention = parts.attention(settings, read_rope(settings, parts.head_dim(settings), base=1e6), qk_norm="head")
    convolution = short_convolution(settings)
    if settings.gguf:
        norm, convolves = parts.norm(settings), settings.layer_flags("attention.recurrent_layers")
    else:
        _pass_over_idle_keys(settings)
        norm, attending = Norm(settings.number("norm_eps", zero=True)), settings.wholes("full_attn_idxs")
        types = settings.layer_types(
            (CONVOLUTION, parts.FULL, "attention"),
            lambda layer: parts.FULL if attending is None or layer in attending else CONVOLUTION,
        )
        convolves = [kind == CONVOLUTION for kind in types]
    mixers = (convolution if convolves and convolves[layer] else attention for layer in settings.layers)
    return parts.blocks(settings, mixers, feed_forward, norm)


def _dense(settings: Settings, layer: int) -> FeedForward:
    """A config gives the width that a layer without a gate would have."""
    if settings.gguf:
        return parts.dense(settings, layer)
    hidden = settings.whole(key := "block_ff_dim" if settings.given("block_ff_dim") else "intermediate_size")
    settings.repeat_of(key, "intermediate_size")
    multiple, multiplier = settings.whole("block_multiple_of"), settings.optional_number("block_ffn_dim_multiplier")
    if not settings.flag("block_auto_adjust_ff_dim"):
        return FeedForward(hidden)
    hidden = 2 * hidden // 3
    if settings.raw("block_ffn_dim_multiplier") is not None:
        hidden = -(-int((multiplier or 0) * hidden) // multiple) * multiple
    if not hidden:
        raise settings.invalid("block_auto_adjust_ff_dim", "false, since the adjusted width would be 0")
    return FeedForward(hidden)


def describe(settings: Settings) -> Spec:
    return parts.decoder(settings, "lfm2", blocks(settings, _dense))


def with_exact_widths(changes: Mapping[str, Any]) -> Mapping[str, Any]:
    if (width := changes.get("block_ff_dim") or changes.get("intermediate_size")) is None:
        return changes
    return {**changes, "intermediate_size": width, "block_ff_dim": width, "block_auto_adjust_ff_dim": False}


def tensor_names(block: Block) -> Names:
    own = names.weights(mixer_norm="operator_norm", ffn_norm="ffn_norm")
    own |= names.weights(**{role: f"feed_forward.{name}" for role, name in MATRICES.items()})
    if isinstance(block.mixer, ShortConvolution):
        own["convolution"] = [Stored("conv.conv.weight", depthwise=True)]
        return own | names.weights(input="conv.in_proj", output="conv.out_proj")
    norms = names.weights(query_norm="self_attn.q_layernorm", key_norm="self_attn.k_layernorm")
    return own | norms | names.weights(output="self_attn.out_proj")


def gguf_names(block: Block) -> Names:
    own = names.weights(input="shortconv.in_proj", convolution="shortconv.conv", output="shortconv.out_proj")
    return own if isinstance(block.mixer, ShortConvolution) else {}


FRAME = Frame(names=names.weights(norm="embedding_norm"), gguf_names=names.weights(norm="token_embd_norm"))
SPELLINGS = {"tie_word_embeddings": "tie_embedding"}
COMMON_DEFAULTS = {
    "norm_eps": 1e-5,
    "max_position_embeddings": 128000,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
}
DEFAULTS = COMMON_DEFAULTS | {
    "block_multiple_of": 256,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": True,
}
FAMILY = Family(
    "lfm2",
    describe,
    ("lfm2",),
    ("lfm2",),
    DEFAULTS,
    tensor_names,
    gguf_names,
    frame=FRAME,
    spellings=SPELLINGS,
    with_exact_widths=with_exact_widths,
)
