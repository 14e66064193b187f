"""Llama 1 to 3, and models of its shape. In GGUF, Mistral and Mixtral are llama too."""

from jaxref.architectures import Family, Settings, parts, read_rope
from jaxref.spec import Attention, Block, Spec


def attention(settings: Settings, base: float = 10000.0) -> Attention:
    # GGUF's converter reorders the rows of q and k, so that rope pairs neighbours.
    rope = read_rope(settings, parts.head_dim(settings), base=base, pairing="neighbours" if settings.gguf else "halves")
    return parts.attention(settings, rope)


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


FAMILY = Family("llama", describe, ("llama",), ("llama",), {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048})
