"""Gemma 3's tower: SigLIP, on images of one size. In the text model, an image's tokens see each other."""

import math

from jaxref.architectures import Names, Stored, names, tower_family as usual
from jaxref.architectures.tower_family import Sections, TowerFamily
from jaxref.layers.vision import Merger, PatchEmbedding, VisionEnds
from jaxref.spec import Block, FeedForward, LayerNorm, Norm, Spec, Tower

STACKS = "vision_tower.vision_model", "vision_tower"  # in the releases, and as transformers saves it


def describe(sections: Sections, spec: Spec) -> Tower:
    own = sections.vision
    own.expect("model_type", "siglip_vision_model")
    own.ignore("vision_use_head")  # Gemma does not read what that head gives
    width, norm, size = own.whole("hidden_size"), LayerNorm(usual.epsilon(own, "layer_norm_eps")), usual.patch_size(own)
    side = own.whole("image_size", least=size, most=size << 12) // size
    if own.gguf:
        pooled = own.whole("projector.scale_factor", 4, most=side)
    else:
        pooled = side // math.isqrt(sections.outer.whole("mm_tokens_per_image", 256, most=side**2))
    patches = PatchEmbedding(width, size, own.whole("num_channels", 3, most=64), bias=True, table="fixed", side=side)
    last_norm = Norm(norm.epsilon, 0.0 if own.gguf else 1.0)
    merger = Merger(width, pooled, spec.width, "mean", patch_norm=norm, norm=last_norm, matrix=spec.width)
    mixer = usual.attention(own, width, qkv_bias=True, output_bias=True)
    mlp = FeedForward(usual.neurons(own), usual.activation(own, "gelu_tanh"), True, gated=False)
    return usual.tower(width, [Block(mixer, mlp, norm) for _ in own.layers], VisionEnds(patches, merger, None))


def block_names(block: Block) -> Names:
    attention = {role: f"self_attn.{role[0]}_proj" for role in names.QKV} | {"output": "self_attn.out_proj"}
    return names.weights(mixer_norm="layer_norm1", ffn_norm="layer_norm2", up="mlp.fc1", down="mlp.fc2", **attention)


def end_names(ends: VisionEnds, gguf: bool) -> Names:
    if gguf:
        return names.weights(position="v.position_embd", merger_patch_norm="v.post_ln") | {
            "patch": usual.kernel("v.patch_embd.weight", ends),
            "merger_norm": ["mm.soft_emb_norm.weight"],
            "merger_matrix": [Stored("mm.input_projection.weight", transposed=True)],
        }
    by_stack = (
        names.weights(position=f"{stack}.embeddings.position_embedding", merger_patch_norm=f"{stack}.post_layernorm")
        | {"patch": usual.kernel(f"{stack}.embeddings.patch_embedding.weight", ends)}
        for stack in STACKS
    )
    return names.combined(*by_stack) | {
        "merger_norm": ["multi_modal_projector.mm_soft_emb_norm.weight"],
        "merger_matrix": [Stored("multi_modal_projector.mm_input_projection_weight", transposed=True)],
    }


DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
TOWER = TowerFamily(
    "gemma3",
    describe,
    lambda text, spec: {"sees_ahead": "always"},
    {"gemma3": "Gemma3"},
    ("gemma3",),
    "gemma3",
    {"image": (262144, "<image_soft_token>")},
    DEFAULTS,
    block_names,
    end_names,
    roots=("", "model."),
    layers=tuple(f"{stack}.encoder.layers" for stack in STACKS),
    text_root="language_model.model.",
    marks={"boi_token_id": "<start_of_image>", "eoi_token_id": "<end_of_image>"},
    processor="Gemma3ImageProcessor",
)
