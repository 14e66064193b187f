"""Qwen3-Next: the hybrid of Qwen3.5 with fused projections, whose value heads stay grouped in GGUF too."""

from jaxref.architectures import parts
from jaxref.architectures.families import qwen2_moe, qwen3_5
from jaxref.architectures.family import Family
from jaxref.architectures.settings import Settings
from jaxref.spec import Block, Spec


def describe(settings: Settings) -> Spec:
    delta = qwen3_5.gated_delta(settings, tiled_in_gguf=False)
    norm = parts.norm(settings, zero_centred=True)
    blocks = (
        Block(mixer, qwen2_moe.feed_forward(settings, layer, shared=True, normalise=True), norm)
        for layer, mixer in enumerate(qwen3_5.mixers(settings, delta))
    )
    return parts.decoder(settings, "qwen3_next", blocks)


FAMILY = Family("qwen3_next", describe, ("qwen3_next",), ("qwen3next",), qwen3_5.DEFAULTS | {"num_experts_per_tok": 10})
