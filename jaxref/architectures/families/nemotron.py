"""Nemotron-4 and Minitron: zero-centred LayerNorm, a squared ReLU with no gate, and partial rope."""

from dataclasses import replace

from jaxref.architectures import Family, Settings, parts
from jaxref.spec import FeedForward, Spec


def _feed_forward(settings: Settings, layer: int) -> FeedForward:
    return replace(parts.dense(settings, layer), activation=parts.activation(settings, default="relu2"), gated=False)


def describe(settings: Settings) -> Spec:
    mixer = parts.attention(settings, parts.rope(settings, fraction=0.5))
    settings.yields_to("kv_channels", "head_dim", mixer.head_dim, by_default=not settings.given("head_dim"))
    if settings.gguf:
        settings.ignore("rms_norm_eps")  # the converter writes its one epsilon under both names
    norm = replace(parts.layer_norm(settings, "norm_eps"), offset=0.0 if settings.gguf else 1.0)
    return parts.decoder(
        settings, "nemotron", parts.blocks(settings, [mixer] * len(settings.layers), _feed_forward, norm)
    )


DEFAULTS = {"norm_eps": 1e-5, "max_position_embeddings": 4096}
FAMILY = Family("nemotron", describe, ("nemotron",), ("nemotron",), DEFAULTS)
