"""Mistral: Llama with a sliding window."""

from jaxref.architectures import parts
from jaxref.architectures.family import Family
from jaxref.architectures.settings import Settings
from jaxref.spec import Block, Spec


def describe(settings: Settings) -> Spec:
    mixer = parts.attention(settings, window=settings.optional_whole("sliding_window"))
    blocks = (Block(mixer, parts.dense(settings, layer), parts.norm(settings)) for layer in settings.layers)
    return parts.decoder(settings, "mistral", blocks)


DEFAULTS = {"rms_norm_eps": 1e-6, "sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}
FAMILY = Family("mistral", describe, ("mistral",), defaults=DEFAULTS)
