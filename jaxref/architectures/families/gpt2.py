"""GPT-2: LayerNorm, learned positions, no gate, and matrices that are stored transposed."""

from dataclasses import replace

from jaxref.architectures import Family, Frame, Names, Settings, Stored, names, parts
from jaxref.spec import Attention, Block, FeedForward, Spec


def attention(settings: Settings, layer: int) -> Attention:
    width, heads = settings.whole("hidden_size"), settings.whole("num_attention_heads", most=parts.MOST_HEADS)
    if width % heads:
        raise settings.invalid("num_attention_heads", f"a divisor of the width, {width}")
    settings.expect("num_key_value_heads", heads)
    scale = (width // heads) ** -0.5 if settings.flag("scale_attn_weights", True) else 1.0
    if settings.flag("scale_attn_by_inverse_layer_idx"):
        scale /= layer + 1
    return Attention(heads, heads, width // heads, scale, None, qkv_bias=True, output_bias=True)


def _feed_forward(settings: Settings, layer: int) -> FeedForward:
    key, usual = "intermediate_size", 4 * settings.whole("hidden_size")
    hidden = settings.of_layer(key, layer) if settings.given(key) else settings.whole(key, usual)
    return parts.ungated(settings, hidden, "activation_function")


def describe(settings: Settings, family: str = "gpt2", mixer: parts.OfLayer = attention) -> Spec:
    # These concern other heads than the language model's, or only the order of roundings.
    settings.ignore("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels", "_num_labels")
    settings.ignore("n_ctx", "n_special", "predict_special_tokens", "output_past", "reorder_and_upcast_attn")
    mixers = (mixer(settings, layer) for layer in settings.layers)
    blocks = parts.blocks(settings, mixers, _feed_forward, parts.layer_norm(settings, "layer_norm_epsilon"))
    return replace(parts.decoder(settings, family, blocks), learned_positions=settings.whole("max_position_embeddings"))


def tensor_names(block: Block) -> Names:
    modules = {"output": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
    return names.combined(
        names.weights(mixer_norm="ln_1", ffn_norm="ln_2"),
        names.fused_qkv("attn.c_attn.weight", block, transposed=True),
        {role: [Stored(f"{module}.weight", transposed=True)] for role, module in modules.items()},
    )


SPELLINGS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
DEFAULTS = {
    "vocab_size": 50257,
    "hidden_size": 768,
    "max_position_embeddings": 1024,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
}
FRAME = Frame(
    roots=("transformer.", ""),
    layers="h",
    embeddings=("wte",),
    names=names.weights(norm="ln_f", position_embedding="wpe"),
    buffers=(".attn.bias", ".attn.masked_bias"),
)
FAMILY = Family("gpt2", describe, ("gpt2",), ("gpt2",), DEFAULTS, tensor_names, frame=FRAME, spellings=SPELLINGS)
