"""Qwen3-VL's tower: Qwen2-VL's with a table of positions, and further mergers on the way, which it calls deepstack."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxref.architectures import Names, Settings, names, tower_family as usual
from jaxref.architectures.tower_family import Sections
from jaxref.architectures.towers import qwen2_vl
from jaxref.layers.vision import VisionEnds
from jaxref.spec import Block, FeedForward, LayerNorm, Spec, Tower

DEEPSTACK = "deepstack_visual_indexes"


def in_text(text: Settings, spec: Spec) -> Mapping[str, Any]:
    levels = text.optional_whole("n_deepstack_layers") if text.gguf else 0  # otherwise the tower tells
    return {"rope_axes": qwen2_vl.rope_axes(text, spec, [24, 20, 20], interleaved=True), "deepstack": levels or 0}


def _deepstack(own: Settings) -> list[int]:
    if own.gguf:
        return [layer for layer, flag in enumerate(own.layer_flags("is_deepstack_layers") or ()) if flag]
    if (layers := own.wholes(DEEPSTACK) or []) != sorted(set(layers)) or min(layers, default=0) < 0:
        raise own.unsupported(DEEPSTACK, "handled are the numbers of blocks in rising order")
    return [layer for layer in layers if layer in own.layers]


def describe(sections: Sections, spec: Spec) -> Tower:
    own = sections.vision
    width, norm = own.whole("hidden_size"), LayerNorm(usual.epsilon(own))
    entries = usual.shape_of(own, "v.position_embd.weight")[0] if own.gguf else own.whole("num_position_embeddings")
    if (side := math.isqrt(entries)) ** 2 != entries or side > 1 << 12:
        raise own.invalid("num_position_embeddings", "a square, with a side of at most 4096")
    patches = qwen2_vl.patches(own, width, bias=True, table="resized", side=side)
    mixer = qwen2_vl.attention(own, width)
    mlp = FeedForward(usual.neurons(own), usual.activation(own, "gelu_tanh"), True, gated=False)
    last, earlier = qwen2_vl.merger(own, width, spec, patch_norm=norm), qwen2_vl.merger(own, width, spec, norm=norm)
    deepstack = tuple((layer, earlier) for layer in _deepstack(own))
    ends = VisionEnds(patches, last, "image_grid_thw", usual.rope_axes(mixer), deepstack=deepstack)
    return usual.tower(width, [Block(mixer, mlp, norm) for _ in own.layers], ends)


def block_names(block: Block) -> Names:
    return qwen2_vl.block_names(block) | names.weights(up="mlp.linear_fc1", down="mlp.linear_fc2")


def end_names(ends: VisionEnds, gguf: bool) -> Names:
    def merger(roles: str, module: str, norm: str = "norm") -> Names:
        matrix = f"{module}.{'fc' if gguf else 'linear_fc'}"
        return names.weights(
            **{roles + norm: f"{module}.norm", f"{roles}up": f"{matrix}1", f"{roles}down": f"{matrix}2"}
        )

    found = qwen2_vl.end_names(ends, gguf) | names.weights(position="v.position_embd" if gguf else "visual.pos_embed")
    for level, (layer, _) in enumerate(ends.deepstack):
        module = f"v.deepstack.{layer}" if gguf else f"visual.deepstack_merger_list.{level}"
        found |= merger(f"deepstack_{level}_", module)
    return found if gguf else found | merger("merger_", "visual.merger", "patch_norm")


COMMON_DEFAULTS = {
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "hidden_act": "gelu_pytorch_tanh",
    "patch_size": 16,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
}
TOWER = replace(
    qwen2_vl.TOWER,
    name="qwen3_vl",
    describe=describe,
    in_text=in_text,
    model_types={"qwen3_vl": "Qwen3VL", "qwen3_vl_moe": "Qwen3VLMoe"},
    gguf_architectures=("qwen3vl", "qwen3vlmoe"),
    projector_type="qwen3vl_merger",
    defaults=COMMON_DEFAULTS | {DEEPSTACK: [8, 16, 24]},
    names=block_names,
    end_names=end_names,
    roots=("model.", ""),
    text_root="model.language_model.",
)
