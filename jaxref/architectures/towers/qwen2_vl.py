"""Qwen2-VL's tower, and the rope in three sections that its text model shares with its successors."""

from collections.abc import Mapping
from typing import Any

from jaxref.architectures import Names, Settings, names, tower_family as usual
from jaxref.architectures.rope_settings import rope_parameters
from jaxref.architectures.tower_family import Sections, TowerFamily
from jaxref.layers.declaration import Holds
from jaxref.layers.rope import axes_in_runs, axes_in_turn
from jaxref.layers.vision import Merger, PatchEmbedding, VisionEnds
from jaxref.spec import Attention, Block, FeedForward, LayerNorm, Norm, Spec, Tower


def rope_axes(text: Settings, spec: Spec, default: list[int], *, interleaved: bool) -> tuple[int, ...]:
    """For each pair of the text model's rope, whether it follows a token's time, row or column."""
    ropes = (site.rope for layer in range(spec.layers) if (site := spec.site_that(Holds.ANGLE, layer)))
    if (rope := next(ropes, None)) is None:
        return ()
    if text.gguf:
        keys = "rope.dimension_sections", "rope.mrope_section", "mrope_sections"  # the last two are Ollama's
        settings, key = text, next(filter(text.given, keys), keys[0])
    else:
        settings, key = rope_parameters(text), "mrope_section"
        settings.expect("mrope_interleaved", interleaved)
    sections, pairs = settings.wholes(key) or default, rope.dims // 2
    if len(sections) < 3 or any(sections[3:]) or min(sections) < 0 or not (interleaved or sum(sections) == pairs):
        raise settings.invalid(key, f"three numbers that share out the {pairs} pairs of a head")
    return axes_in_turn(sections, pairs) if interleaved else axes_in_runs(sections[:3])


def in_text(text: Settings, spec: Spec) -> Mapping[str, Any]:
    return {"rope_axes": rope_axes(text, spec, [16, 24, 24], interleaved=False)}


def attention(own: Settings, width: int) -> Attention:
    return usual.with_rope(own, usual.attention(own, width, qkv_bias=True, output_bias=True))


def patches(own: Settings, width: int, **features: Any) -> PatchEmbedding:
    own.ignore("in_chans", "spatial_patch_size", "tokens_per_second")  # transformers reads none for an image
    channels, frames = own.whole("in_channels", 3, most=64), own.whole("temporal_patch_size", 2, most=64)
    return PatchEmbedding(width, usual.patch_size(own), channels, frames, frames_apart=own.gguf, **features)


def merger(own: Settings, width: int, spec: Spec, key: str = "out_hidden_size", **norms: Norm) -> Merger:
    if not own.gguf and own.whole(key) != spec.width:
        raise own.invalid(key, f"the text model's width, {spec.width}")
    side = own.whole("spatial_merge_size", 2, most=64)
    return Merger(width, side, spec.width, "by_patch", hidden=width * side**2, bias=True, **norms)  # type: ignore[arg-type]


def describe(sections: Sections, spec: Spec) -> Tower:
    own = sections.vision
    width, norm = own.whole("hidden_size" if own.gguf else "embed_dim"), LayerNorm(usual.epsilon(own))
    hidden = usual.neurons(own) if own.gguf else int(width * own.number("mlp_ratio"))
    mixer, mlp = attention(own, width), FeedForward(hidden, usual.activation(own, "gelu_sigmoid"), True, gated=False)
    last = merger(own, width, spec, "hidden_size", patch_norm=norm)
    ends = VisionEnds(patches(own, width), last, "image_grid_thw", usual.rope_axes(mixer))
    return usual.tower(width, [Block(mixer, mlp, norm) for _ in own.layers], ends)


def block_names(block: Block) -> Names:
    """For all of Qwen's towers."""
    return names.combined(
        names.weights(mixer_norm="norm1", ffn_norm="norm2", output="attn.proj"),
        names.fused_qkv("attn.qkv.weight", block),
        names.feed_forward("mlp.{}_proj.weight") if getattr(block.feed_forward, "gated", None) else {},
        names.weights(up="mlp.fc1", down="mlp.fc2"),
    )


def end_names(ends: VisionEnds, gguf: bool) -> Names:
    if gguf:
        return names.weights(merger_patch_norm="v.post_ln", merger_up="mm.0", merger_down="mm.2") | {
            "frame_0": usual.kernel("v.patch_embd.weight", ends),
            "frame_1": usual.kernel("v.patch_embd.weight.1", ends),
        }
    own = {"merger_patch_norm": "ln_q", "merger_up": "mlp.0", "merger_down": "mlp.2"}
    merging = names.weights(**{role: f"visual.merger.{name}" for role, name in own.items()})
    return merging | {"patch": usual.kernel("visual.patch_embed.proj.weight", ends, ends.patches.frames)}


COMMON_DEFAULTS = {"num_hidden_layers": 32, "num_attention_heads": 16, "hidden_size": 3584, "patch_size": 14}
TOWER = TowerFamily(
    "qwen2_vl",
    describe,
    in_text,
    {"qwen2_vl": "Qwen2VL"},
    ("qwen2vl",),
    "qwen2vl_merger",
    {"image": (151655, "<|image_pad|>"), "video": (151656, "<|video_pad|>")},
    COMMON_DEFAULTS | {"embed_dim": 1280, "hidden_act": "quick_gelu", "mlp_ratio": 4},
    block_names,
    end_names,
    roots=("", "model."),
    layers=("visual.blocks",),
    text_root="model.",
    marks={"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"},
    processor="Qwen2VLImageProcessor",
    spellings={"num_hidden_layers": "depth", "num_attention_heads": "num_heads"},
)
