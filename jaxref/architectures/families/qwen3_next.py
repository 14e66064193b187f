"""Qwen3-Next: the hybrid of Qwen3.5 with fused projections, whose value heads stay grouped in GGUF too."""

from jaxref.architectures import Family, Settings, names, parts
from jaxref.architectures.families import qwen2_moe, qwen3_5
from jaxref.spec import Spec


def describe(settings: Settings) -> Spec:
    mixers = qwen3_5.mixers(settings, qwen3_5.gated_delta(settings, tiled_in_gguf=False))
    blocks = parts.blocks(settings, mixers, qwen2_moe.feed_forward, parts.norm(settings, zero_centred=True))
    return parts.decoder(settings, "qwen3_next", blocks)


DEFAULTS = qwen3_5.DEFAULTS | {"num_experts_per_tok": 10}
DRAFTS = qwen3_5.draft_layers(qwen2_moe.feed_forward, unstated=1)  # releases have one, and do not say so
FAMILY = Family(
    "qwen3_next", describe, ("qwen3_next",), ("qwen3next",), DEFAULTS, names.fused_into_memory, drafts=DRAFTS
)
