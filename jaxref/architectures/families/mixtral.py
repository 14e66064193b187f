"""Mixtral: Mistral with routed experts."""

from jaxref.architectures import Family, Names, Settings, names, parts, read_rope
from jaxref.spec import Block, Spec


def describe(settings: Settings) -> Spec:
    rope = read_rope(settings, parts.head_dim(settings), base=1e6)
    mixer = parts.attention(settings, rope, window=settings.optional_whole("sliding_window"))
    norm = parts.norm(settings)
    blocks = (Block(mixer, parts.experts(settings, layer, "intermediate_size"), norm) for layer in settings.layers)
    return parts.decoder(settings, "mixtral", blocks)


def tensor_names(block: Block) -> Names:
    expert = "block_sparse_moe.experts.{expert}"
    bias: Names = {"selection_bias": ["block_sparse_moe.e_score_correction_bias"]}
    return bias | names.weights(
        router="block_sparse_moe.gate", expert_gate=f"{expert}.w1", expert_up=f"{expert}.w3", expert_down=f"{expert}.w2"
    )


DEFAULTS = {"rms_norm_eps": 1e-5, "num_key_value_heads": 8, "num_experts_per_tok": 2, "max_position_embeddings": 131072}
FAMILY = Family("mixtral", describe, ("mixtral",), defaults=DEFAULTS, names=tensor_names)
