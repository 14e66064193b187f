"""Mistral 3's tower, Pixtral: a first norm, and then Llama's blocks."""

from jaxref.architectures import Names, names, parts, tower_family as usual
from jaxref.architectures.tower_family import Sections, TowerFamily
from jaxref.layers.vision import Merger, PatchEmbedding, VisionEnds
from jaxref.spec import Block, FeedForward, Norm, Spec, Tower


def describe(sections: Sections, spec: Spec) -> Tower:
    outer, own = sections.outer, sections.vision
    own.expect("model_type", "pixtral")
    own.ignore("image_size", "vocab_size")
    width, norm = own.whole("hidden_size"), Norm(usual.epsilon(own, fixed=1e-5))
    # GGUF's converter permutes the rows of q and k, as it does Llama's.
    mixer = usual.attention(own, width)
    mixer = usual.with_rope(own, mixer, staggered=True, pairing="neighbours" if own.gguf else "halves")
    own.yields_to("head_dim", "a head's share of the width", mixer.head_dim)
    if own.gguf:
        side, activation, bias = own.whole("spatial_merge_size", most=64), "gelu", "mm.1.bias" in own.tensors
    else:
        outer.expect("vision_feature_layer", -1, len(own.layers))
        side, bias = outer.whole("spatial_merge_size", 2, most=64), outer.flag("multimodal_projector_bias")
        activation = parts.activation(outer, "projector_hidden_act", "gelu")
    sizes = {"matrix": width, "hidden": spec.width, "activation": activation, "bias": bias}
    merger = Merger(width, side, spec.width, "by_channel", Norm(spec.head.norm.epsilon), **sizes)  # type: ignore[arg-type]
    patches = PatchEmbedding(width, usual.patch_size(own), own.whole("num_channels", 3, most=64), norm=norm)
    block = Block(mixer, FeedForward(usual.neurons(own), usual.activation(own, "gelu")), norm)
    ends = VisionEnds(patches, merger, "image_sizes", usual.rope_axes(mixer))
    return usual.tower(width, [block for _ in own.layers], ends)


def block_names(block: Block) -> Names:
    attention = names.weights(**{role: f"attention.{role[0]}_proj" for role in (*names.QKV, "output")})
    norms = names.weights(mixer_norm="attention_norm", ffn_norm="ffn_norm")
    return attention | norms | names.feed_forward("feed_forward.{}_proj.weight")


# Each role's module in safetensors, and in GGUF.
ENDS = {
    "norm": ("vision_tower.ln_pre", "v.pre_ln"),
    "merger_patch_norm": ("multi_modal_projector.norm", "mm.input_norm"),
    "merger_matrix": ("multi_modal_projector.patch_merger.merging_layer", "mm.patch_merger"),
    "merger_up": ("multi_modal_projector.linear_1", "mm.1"),
    "merger_down": ("multi_modal_projector.linear_2", "mm.2"),
}


def end_names(ends: VisionEnds, gguf: bool) -> Names:
    patch = usual.kernel("v.patch_embd.weight" if gguf else "vision_tower.patch_conv.weight", ends)
    return names.weights(**{role: modules[gguf] for role, modules in ENDS.items()}) | {"patch": patch}


DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "patch_size": 16,
    "hidden_act": "gelu",
}
TOWER = TowerFamily(
    "mistral3",
    describe,
    lambda text, spec: {},
    {"mistral3": "Mistral3"},
    ("mistral3", "llama"),
    "pixtral",
    {"image": (10, "[IMG]")},
    DEFAULTS,
    block_names,
    end_names,
    roots=("", "model."),
    layers=("vision_tower.transformer.layers",),
    text_root="language_model.model.",
    marks={"image_break_token_id": "[IMG_BREAK]", "image_end_token_id": "[IMG_END]"},
    processor="PixtralImageProcessor",
)
