"""Llama 1 to 3, and models of its shape. In GGUF, Mistral and Mixtral are llama too."""

from jaxref.architectures import Family, Settings, parts
from jaxref.layers.declaration import Layer
from jaxref.spec import Attention, Block, Spec


def attention(settings: Settings, base: float = 10000.0) -> Attention:
    return parts.attention(settings, parts.reordered_rope(settings, base))


def decoder(settings: Settings, family: str, mixer: Layer, feed_forward: parts.OfLayer = parts.dense) -> Spec:
    """For a family whose blocks all have this mixer, and the usual norms."""
    mixers = [mixer] * len(settings.layers)
    return parts.decoder(settings, family, parts.blocks(settings, mixers, feed_forward, parts.norm(settings)))


def describe(settings: Settings) -> Spec:
    settings.ignore("is_llama_config")
    settings.expect("rope_interleaved", False)
    if settings.gguf and (window := settings.optional_whole("sliding_window")):
        settings.idle_up_to("sliding_window", window)
        settings.note("the file's sliding window is not applied, since llama.cpp ignores it on this architecture")
    if settings.gguf:
        settings.expect("rope.dimension_count", parts.head_dim(settings))  # llama.cpp refuses any other
    routed = settings.gguf and settings.optional_whole("expert_count")
    mixer, norm = attention(settings), parts.norm(settings)
    feed_forward = parts.experts if routed else parts.dense
    blocks = (Block(mixer, feed_forward(settings, layer, "intermediate_size"), norm) for layer in settings.layers)
    return parts.decoder(settings, "mixtral" if routed else "llama", blocks)


DEFAULTS = {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
SIZES = {"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
FAMILY = Family(
    "llama",
    describe,
    ("llama", "llava"),
    ("llama",),
    DEFAULTS,
    wrapped_defaults=SIZES | {"intermediate_size": 11008},
    text_model_may_tie_head=True,
)
