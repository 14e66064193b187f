"""Hunyuan: the norms of q and k, with their gains, come after rope."""

from dataclasses import replace

from jaxref.architectures import Family, Names, Settings, names, parts, read_rope
from jaxref.architectures.families import llama
from jaxref.architectures.rope_settings import rope_parameters
from jaxref.spec import Attention, Block, Rope, Spec


def _rope(settings: Settings) -> Rope:
    if settings.gguf:
        return parts.rope(settings)
    parameters, size = rope_parameters(settings), parts.head_dim(settings)
    if parameters.raw("rope_type") != "dynamic" or not (alpha := parameters.optional_number("alpha")):
        return read_rope(settings, size, parameters=parameters)
    if size <= 2:
        raise settings.invalid("head_dim", "more than 2, for a rope with an alpha")
    # With an alpha, nothing about it is dynamic.
    parameters.ignore("factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
    rope = read_rope(settings, size, parameters=parameters.without("rope_type"))
    return replace(rope, base=rope.base * alpha ** (size / (size - 2)))


def attention(settings: Settings) -> Attention:
    mixer = parts.attention(settings, _rope(settings), qk_norm="turned_head")
    settings.yields_to("attention_head_dim", "head_dim", mixer.head_dim, by_default=not settings.given("head_dim"))
    return mixer


def describe(settings: Settings) -> Spec:
    return llama.decoder(settings, "hunyuan_v1_dense", attention(settings))


def tensor_names(block: Block) -> Names:
    return names.weights(query_norm="self_attn.query_layernorm", key_norm="self_attn.key_layernorm")


FIXED = {"use_qk_norm": True, "use_rotary_pos_emb": True, "norm_type": "rms"} | dict.fromkeys(
    ("use_cla", "use_mla", "mlp_bias", "add_classification_head", "position_embedding_xdrope"), False
)
# Of a classifier, of images, and of the tokenizer.
HARMLESS = (
    *("cla_share_factor", "class_num", "dense_list", "pool_type", "org_vocab_size", "pad_id", "mask_init_id"),
    *(f"{medium}_{end}_id" for medium in ("im", "text", "video") for end in ("start", "end")),
    *("im_newline_id", "num_media_embeds", "skip_cls_token", "anyres_pooling_size", "anyres_vit_max_image_size"),
    *("anyres_vit_two_views", "vit_add_patchemb_bias", "vit_input_resolution", "vit_mapping_type", "vit_norm_type"),
    *("vit_patch", "vit_path", "vit_remove_prenorm", "vit_token", "vit_type", "vit_used_rms_norm"),
)
DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 2048}
FAMILY = Family(
    "hunyuan_v1_dense",
    describe,
    ("hunyuan_v1_dense",),
    ("hunyuan-dense",),
    DEFAULTS,
    tensor_names,
    fixed=FIXED,
    harmless=HARMLESS,
)
