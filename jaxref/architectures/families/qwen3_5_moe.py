"""Qwen3.5's mixtures of experts."""

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import qwen2_moe, qwen3_5
from jaxref.spec import Spec


def describe(settings: Settings) -> Spec:
    settings.expect("mlp_only_layers", [])
    settings.expect("decoder_sparse_step", 1)
    if not settings.gguf:
        settings.expect("norm_topk_prob", True)
    settings.expect("output_gate_type", "silu", "swish")
    mixers = qwen3_5.mixers(settings, qwen3_5.gated_delta(settings))
    blocks = parts.blocks(settings, mixers, qwen2_moe.feed_forward, parts.norm(settings, zero_centred=True))
    return parts.decoder(settings, "qwen3_5_moe", blocks)


DEFAULTS = qwen3_5.DEFAULTS | {"num_experts_per_tok": 8}
DRAFTS = qwen3_5.draft_layers(qwen2_moe.feed_forward)
FAMILY = Family("qwen3_5_moe", describe, ("qwen3_5_moe_text", "qwen3_5_moe"), ("qwen35moe",), DEFAULTS, drafts=DRAFTS)
