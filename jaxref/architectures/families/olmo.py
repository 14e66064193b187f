"""The first OLMo: LayerNorm without weights, and a limit on q, k and v."""

from dataclasses import replace

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import llama
from jaxref.spec import LayerNorm, Spec


def describe(settings: Settings) -> Spec:
    mixer = replace(llama.attention(settings), clip=settings.optional_number("clip_qkv"))
    epsilon = settings.number("attention.layer_norm_epsilon") if settings.gguf else 1e-5
    norm = LayerNorm(epsilon, gains=None, bias=False)
    return parts.decoder(settings, "olmo", parts.blocks(settings, [mixer] * len(settings.layers), parts.dense, norm))


FAMILY = Family("olmo", describe, ("olmo",), ("olmo",), {"max_position_embeddings": 2048})
