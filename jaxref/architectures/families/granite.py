"""Granite: Llama with four multipliers."""

from collections.abc import Callable
from dataclasses import replace

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import llama
from jaxref.spec import Attention, Spec


def multipliers(settings: Settings) -> list[float | None]:
    """In GGUF a multiplier of 0 means none."""
    keys = "attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"
    return [settings.optional_number(key) if settings.gguf else settings.number(key, 1.0) for key in keys]


def decoder(
    settings: Settings,
    family: str,
    feed_forward: parts.OfLayer,
    of_layer: Callable[[Attention, int], Attention] = lambda mixer, layer: mixer,
) -> Spec:
    mixer, (scale, embedding, residual, divisor) = llama.attention(settings), multipliers(settings)
    if settings.gguf:
        settings.expect("shared_expert_intermediate_size", 0)
        if not settings.flag("rope.scaling.finetuned", True):
            mixer = replace(mixer, rope=None, paired_rows=True)
    mixer, norm = replace(mixer, scale=scale or mixer.scale), parts.norm(settings)
    blocks = parts.blocks(
        settings, (of_layer(mixer, at) for at in settings.layers), feed_forward, norm, scale=residual or 1.0
    )
    return parts.decoder(settings, family, blocks, embedding or 1.0, divisor=divisor or 1.0)


def describe(settings: Settings) -> Spec:
    return decoder(settings, "granite", parts.dense)


DEFAULTS = {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
FAMILY = Family("granite", describe, ("granite",), ("granite",), DEFAULTS)
