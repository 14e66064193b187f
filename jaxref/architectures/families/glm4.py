"""GLM-4: norms on both sides of each layer, and rope on neighbours in half of each head."""

from functools import partial

from jaxref.architectures import Family, Names, Settings, names, parts
from jaxref.spec import Attention, Block, Spec


def attention(settings: Settings) -> Attention:
    return parts.attention(settings, parts.rope(settings, pairing="neighbours", fraction=0.5), output_bias=False)


def describe(settings: Settings) -> Spec:
    if settings.gguf and any(settings.wholes("rope.dimension_sections") or ()):
        raise settings.unsupported("rope.dimension_sections", "it marks a GLM-4V, whose rope pairs other channels")
    mixer, norm = attention(settings), parts.norm(settings)
    blocks = (Block(mixer, parts.dense(settings, layer), norm, output_norm=norm) for layer in settings.layers)
    return parts.decoder(settings, "glm4", blocks)


def tensor_names(block: Block) -> Names:
    return names.fused_gate_up("mlp.gate_up_proj.weight", block) | names.weights(
        mixer_output_norm="post_self_attn_layernorm",
        ffn_norm="post_attention_layernorm",
        ffn_output_norm="post_mlp_layernorm",
    )


DEFAULTS = {
    "rms_norm_eps": 1.5625e-7,
    "max_position_embeddings": 131072,
    "head_dim": 128,
    "num_key_value_heads": 2,
    "attention_bias": True,
}
gguf_names = partial(names.fused_gate_up, "ffn_up.weight")
FAMILY = Family("glm4", describe, ("glm4",), ("glm4",), DEFAULTS, tensor_names, gguf_names, pairs_neighbours=True)
