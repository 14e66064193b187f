"""Gemma 2: norms on both sides of each layer, softcaps, and a window in every other layer."""

from collections.abc import Iterable
from dataclasses import replace

from jaxref.architectures import Family, Settings, parts
from jaxref.spec import Attention, Block, FeedForward, Spec


def query_scale(settings: Settings, layers_of_27b: int) -> float:
    if not settings.gguf:
        return settings.number("query_pre_attn_scalar") ** -0.5
    settings.note("GGUF does not store the attention scale; it is chosen by the model's size, as in llama.cpp")
    if len(settings.layers) == layers_of_27b:
        return (settings.whole("hidden_size") / settings.whole("num_attention_heads")) ** -0.5
    return parts.head_dim(settings) ** -0.5


def decoder(settings: Settings, family: str, mixers: Iterable[Attention], softcap: float | None) -> Spec:
    settings.ignore("hidden_act", "sliding_window_size")  # transformers reads hidden_activation and sliding_window
    # By "gelu", Gemma's configs mean the tanh form.
    if not settings.given("hidden_activation") and settings.raw("hidden_act") not in (
        None,
        "gelu_pytorch_tanh",
        "gelu",
    ):
        settings.dispute("hidden_act")
    if not settings.given("sliding_window"):
        settings.repeat_of("sliding_window", "sliding_window_size")
    settings.expect("use_bidirectional_attention", False)
    activation = parts.activation(settings, "hidden_activation", "gelu_pytorch_tanh")
    norm = parts.norm(settings, zero_centred=True)
    blocks = (
        Block(mixer, FeedForward(settings.of_layer("intermediate_size", layer), activation), norm, output_norm=norm)
        for layer, mixer in enumerate(mixers)
    )
    return parts.decoder(settings, family, blocks, settings.whole("hidden_size") ** 0.5, softcap=softcap)


def _softcap(settings: Settings, key: str) -> float | None:
    if not settings.gguf or settings.given(key):
        return settings.optional_number(key)
    settings.note(f"the file has no {key}; it is {SOFTCAPS[key]}, as in llama.cpp")
    return SOFTCAPS[key]


def describe(settings: Settings) -> Spec:
    softcap = _softcap(settings, "attn_logit_softcapping")
    mixer = parts.attention(settings, scale=query_scale(settings, 46), softcap=softcap)
    if settings.gguf and mixer.rope:
        settings.expect("rope.freq_base_swa", mixer.rope.base)
    windows = parts.alternating_windows(settings, 2, 4096 if settings.gguf else None)
    mixers = (replace(mixer, window=window) for window in windows)
    return decoder(settings, "gemma2", mixers, _softcap(settings, "final_logit_softcapping"))


COMMON_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
SOFTCAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
DEFAULTS = COMMON_DEFAULTS | SOFTCAPS | {"vocab_size": 256000, "max_position_embeddings": 8192}
FAMILY = Family("gemma2", describe, ("gemma2",), ("gemma2",), DEFAULTS)
