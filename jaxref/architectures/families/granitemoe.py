"""Granite's mixtures of experts, with their four multipliers."""

from dataclasses import replace

from jaxref.architectures import Family, Names, Settings, names, parts
from jaxref.architectures.families import llama
from jaxref.spec import Block, Spec


def describe(settings: Settings) -> Spec:
    mixer = llama.attention(settings)
    # In GGUF a multiplier of 0 means none.
    scale, embedding, residual, divisor = (
        settings.optional_number(key) if settings.gguf else settings.number(key, 1.0)
        for key in ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
    )
    if settings.gguf:
        settings.expect("shared_expert_intermediate_size", 0)
        settings.expect("rope.scaling.finetuned", True)  # false switches rope off
    mixer, norm = replace(mixer, scale=scale or mixer.scale), parts.norm(settings)
    experts = (parts.experts(settings, layer, "intermediate_size") for layer in settings.layers)
    blocks = (Block(mixer, routed, norm, residual_scale=residual or 1.0) for routed in experts)
    return parts.decoder(settings, "granitemoe", blocks, embedding or 1.0, divisor=divisor or 1.0)


def tensor_names(block: Block) -> Names:
    return names.combined(
        names.fused_gate_up("block_sparse_moe.input_linear.weight", block, "expert_"),
        names.weights(router="block_sparse_moe.router.layer", expert_down="block_sparse_moe.output_linear"),
        names.fused_gate_up("block_sparse_moe.experts.gate_up_proj", block, "expert_"),
        {"router": ["block_sparse_moe.router.weight"], "expert_down": ["block_sparse_moe.experts.down_proj"]},
    )


DEFAULTS = {"rms_norm_eps": 1e-6, "num_experts_per_tok": 2, "max_position_embeddings": 2048}
FAMILY = Family("granitemoe", describe, ("granitemoe",), ("granitemoe",), DEFAULTS, tensor_names)
