"""Gemma 4's tower: blocks like the text model's, whose projections may clip. In the text, a placeholder is padding."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxref.architectures import Names, Settings, Stored, names, parts, tower_family as usual
from jaxref.architectures.tower_family import Sections, TowerFamily
from jaxref.layers.vision import COLUMN, ROW, ClippedBlock, Merger, PatchEmbedding, VisionEnds
from jaxref.spec import Block, FeedForward, Norm, Spec, Tower

CAUSAL_WIDTHS = 1536, 2560  # GGUF does not say whether an image's tokens see ahead, and llama.cpp goes by these


def in_text(text: Settings, spec: Spec) -> Mapping[str, Any]:
    ahead = spec.width not in CAUSAL_WIDTHS if text.gguf else text.raw("use_bidirectional_attention") == "vision"
    padding = 0 if text.gguf else text.whole("pad_token_id", 0, least=0, most=spec.vocab - 1)
    return {"sees_ahead": "in_windows" if ahead else None, "stand_in": padding}


def describe(sections: Sections, spec: Spec) -> Tower:
    own = sections.vision
    own.expect("attention_bias", False)
    own.ignore("max_position_embeddings", "global_head_dim", "default_output_length")
    own.ignore("image_seq_length", "video_seq_length", "image_size")
    width, norm = own.whole("hidden_size"), Norm(usual.epsilon(own, "rms_norm_eps"))
    if own.gguf:
        size = usual.shape_of(own, "v.blk.0.attn_q.weight")[0] // own.whole("num_attention_heads") or 1
        key_heads = usual.shape_of(own, "v.blk.0.attn_k.weight")[0] // size or 1
        side, pooled = (
            usual.shape_of(own, "v.position_embd.weight")[-2],
            own.whole("projector.scale_factor", 3, most=64),
        )
        clips, standardises = "v.blk.0.attn_q.input_min" in own.tensors, "v.std_bias" in own.tensors
    else:
        size, key_heads = own.whole("head_dim", most=parts.WIDEST_HEAD), own.whole("num_key_value_heads")
        side, pooled = own.whole("position_embedding_size", most=1 << 24), own.whole("pooling_kernel_size", most=64)
        clips, standardises = own.flag("use_clipped_linears"), own.flag("standardize")
    mixer = usual.attention(own, width, size, key_heads=key_heads, scale=1.0, qk_norm="head", value_norm=True)
    if mixer.heads % key_heads:
        raise own.invalid("num_key_value_heads", f"a divisor of the {mixer.heads} query heads")
    mixer = usual.with_rope(own, mixer, 100.0, pairing="quarters")
    mlp = FeedForward(usual.neurons(own), usual.activation(own, "gelu_tanh", "hidden_activation"))
    patches = PatchEmbedding(width, usual.patch_size(own), centres=True, table="by_axis", side=side)
    merger = Merger(width, pooled, spec.width, "mean", norm=norm, norm_has_gain=False, matrix=spec.width)
    merger = replace(merger, scale=width**0.5, standardises=standardises)
    axes = usual.rope_axes(mixer, (COLUMN, ROW))
    ends = VisionEnds(patches, merger, "image_position_ids", axes, channels_last=not own.gguf)
    block = (ClippedBlock if clips else Block)(mixer, mlp, norm, output_norm=norm)
    return usual.tower(width, [block for _ in own.layers], ends)


def block_names(block: Block) -> Names:
    return names.combined(
        names.weights(**{role: f"self_attn.{role[0]}_proj.linear" for role in (*names.QKV, "output")}),
        names.feed_forward("mlp.{}_proj.linear.weight"),
        names.weights(mixer_norm="input_layernorm", mixer_output_norm="post_attention_layernorm"),
        names.weights(ffn_norm="pre_feedforward_layernorm", ffn_output_norm="post_feedforward_layernorm"),
        names.weights(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm"),
    )


def end_names(ends: VisionEnds, gguf: bool) -> Names:
    own, embedder = "v" if gguf else "vision_tower", "vision_tower.patch_embedder"
    table = "v.position_embd.weight" if gguf else f"{embedder}.position_embedding_table"
    return {
        "patch": usual.kernel("v.patch_embd.weight", ends) if gguf else [f"{embedder}.input_proj.weight"],
        "position": [Stored(table, shape=(2, ends.patches.side, ends.patches.width))],
        "merger_shift": [f"{own}.std_bias"],
        "merger_factor": [f"{own}.std_scale"],
        "merger_matrix": ["mm.input_projection.weight" if gguf else "embed_vision.embedding_projection.weight"],
    }


DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "pooling_kernel_size": 3,
    "patch_size": 16,
    "position_embedding_size": 10240,
}
TOWER = TowerFamily(
    "gemma4",
    describe,
    in_text,
    {"gemma4": "Gemma4"},
    ("gemma4",),
    "gemma4v",
    {"image": (258880, "<|image|>"), "video": (258884, "<|video|>"), "audio": (258881, "<|audio|>")},
    DEFAULTS,
    block_names,
    end_names,
    roots=("model.", ""),
    layers=("vision_tower.encoder.layers",),
    text_root="model.language_model.",
    marks={"boi_token_id": "<|image>", "eoi_token_id": "<image|>"},
    processor="Gemma4ImageProcessor",
)
