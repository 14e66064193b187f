"""OLMoE: routed experts, and q and k normed across heads."""

from dataclasses import replace

from jaxref.architectures import Family, Settings, parts
from jaxref.spec import Block, Spec


def describe(settings: Settings) -> Spec:
    if settings.gguf and not settings.given("norm_topk_prob"):
        settings.note("GGUF does not say whether routing weights are renormalised; they are not, as in llama.cpp")
    mixer, norm = parts.attention(settings, qk_norm="projection"), parts.norm(settings)
    mixer = replace(mixer, clip=settings.optional_number("clip_qkv"))
    normalise = settings.flag("norm_topk_prob")
    experts = (parts.experts(settings, layer, "intermediate_size", normalise=normalise) for layer in settings.layers)
    return parts.decoder(settings, "olmoe", (Block(mixer, routed, norm) for routed in experts))


DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "num_experts_per_tok": 8}
FAMILY = Family("olmoe", describe, ("olmoe",), ("olmoe",), DEFAULTS)
