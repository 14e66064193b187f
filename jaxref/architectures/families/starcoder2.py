"""StarCoder2: LayerNorm, no gate, biases, and a window."""

from dataclasses import replace

from jaxref.architectures import Family, Settings, names, parts
from jaxref.architectures.families import gpt_bigcode
from jaxref.spec import FeedForward, Spec


def _feed_forward(settings: Settings, layer: int) -> FeedForward:
    plain = parts.ungated(settings, settings.of_layer("intermediate_size", layer))
    return replace(plain, bias=parts.has(settings, "attention_bias", "ffn_up.bias"))


def describe(settings: Settings) -> Spec:
    if settings.gguf and not settings.given("sliding_window"):
        settings.note("GGUF does not store the window, which is 4096 in the releases; there is none, as in llama.cpp")
    settings.repeat_of("norm_epsilon", "layer_norm_epsilon")
    mixers = [parts.attention(settings, window=settings.optional_whole("sliding_window"))] * len(settings.layers)
    return parts.decoder(
        settings,
        "starcoder2",
        parts.blocks(settings, mixers, _feed_forward, parts.layer_norm(settings, "norm_epsilon")),
    )


DEFAULTS = {
    "norm_epsilon": 1e-5,
    "max_position_embeddings": 4096,
    "num_key_value_heads": 2,
    "attention_bias": True,
    "tie_word_embeddings": True,
}
FAMILY = Family(
    "starcoder2",
    describe,
    ("starcoder2",),
    ("starcoder2",),
    DEFAULTS,
    lambda block: names.weights(up="mlp.c_fc", down="mlp.c_proj"),
    spellings={"attention_bias": "use_bias"},
    fixed={"mlp_type": "default", "norm_type": "layer_norm", "scale_attn_weights": True},
    harmless=(*gpt_bigcode.SOFTMAX_TYPES, "activation_function"),  # the last is left over from the first StarCoder
)
