"""Qwen2.5-VL's tower: Qwen2-VL's with Llama's norms and MLP, in which most layers see only a square window."""

from dataclasses import replace

from jaxref.architectures import Settings, tower_family as usual
from jaxref.architectures.tower_family import Sections
from jaxref.architectures.towers import qwen2_vl
from jaxref.layers.vision import VisionEnds
from jaxref.spec import Block, FeedForward, Norm, Spec, Tower


def _full_layers(own: Settings) -> list[int]:
    if not own.gguf:
        return own.wholes("fullatt_block_indexes") or []
    period = own.whole("n_wa_pattern")
    return list(own.layers[period - 1 :: period])


def describe(sections: Sections, spec: Spec) -> Tower:
    own = sections.vision
    width, norm = own.whole("hidden_size"), Norm(usual.epsilon(own))
    patches, merger = qwen2_vl.patches(own, width), qwen2_vl.merger(own, width, spec, patch_norm=norm)
    token = merger.side * patches.size
    window = own.whole("window_size", 112, least=token, most=1 << 14) // token
    full, mlp = qwen2_vl.attention(own, width), FeedForward(usual.neurons(own), usual.activation(own, "gelu"), True)
    windowed, full_layers = replace(full, window=(window * merger.side) ** 2), _full_layers(own)
    blocks = [Block(full if layer in full_layers else windowed, mlp, norm) for layer in own.layers]
    return usual.tower(width, blocks, VisionEnds(patches, merger, "image_grid_thw", usual.rope_axes(full), window))


DEFAULTS = qwen2_vl.COMMON_DEFAULTS | {
    "intermediate_size": 3420,
    "out_hidden_size": 3584,
    "fullatt_block_indexes": [7, 15, 23, 31],
}
TOWER = replace(
    qwen2_vl.TOWER,
    name="qwen2_5_vl",
    describe=describe,
    model_types={"qwen2_5_vl": "Qwen2_5_VL"},
    projector_type="qwen2.5vl_merger",
    defaults=DEFAULTS,
)
