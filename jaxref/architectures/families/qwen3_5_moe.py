"""Qwen3.5's mixtures of experts."""

from jaxref.architectures import parts
from jaxref.architectures.families import qwen2_moe, qwen3_5
from jaxref.architectures.family import Family
from jaxref.architectures.settings import Settings
from jaxref.spec import Block, Spec


def describe(settings: Settings) -> Spec:
    settings.expect("mlp_only_layers", [])
    settings.expect("decoder_sparse_step", 1)
    if not settings.gguf:
        settings.expect("norm_topk_prob", True)
    settings.expect("output_gate_type", "silu", "swish")
    norm = parts.norm(settings, zero_centred=True)
    blocks = (
        Block(mixer, qwen2_moe.feed_forward(settings, layer, shared=True, normalise=True), norm)
        for layer, mixer in enumerate(qwen3_5.mixers(settings, qwen3_5.gated_delta(settings)))
    )
    return parts.decoder(settings, "qwen3_5_moe", blocks)


DEFAULTS = qwen3_5.DEFAULTS | {"num_experts_per_tok": 8}
FAMILY = Family("qwen3_5_moe", describe, ("qwen3_5_moe_text", "qwen3_5_moe"), ("qwen35moe",), DEFAULTS)
