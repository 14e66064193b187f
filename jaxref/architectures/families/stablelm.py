"""StableLM: LayerNorm and partial rope. Attention may stand beside the feed-forward layer, and norm each head."""

from dataclasses import replace
from functools import partial

from jaxref.architectures import Family, Names, Settings, Stored, names, parts
from jaxref.spec import Attention, Block, Spec


def describe(settings: Settings) -> Spec:
    norm, qkv_bias = parts.layer_norm(settings), parts.has(settings, "use_qkv_bias", *parts.QKV_BIASES)
    mixer = parts.attention(settings, parts.rope(settings, fraction=0.25), qkv_bias=qkv_bias)
    if parts.has(settings, "qk_layernorm", "attn_q_norm.weight"):
        mixer = replace(mixer, qk_norm="each_head", norm=replace(norm, bias=False))
    parallel = settings.flag("use_parallel_residual")
    if settings.gguf:  # the converter's key is true unless the config denies it, so llama.cpp goes by the tensors
        parallel = "ffn_norm.weight" not in settings.block_tensors
        if not settings.given("rope.freq_base"):
            settings.note("the converter does not write rope's base, so it is 10000, as in llama.cpp")
    mixers, beside = [mixer] * len(settings.layers), "same_input" if parallel else None
    return parts.decoder(settings, "stablelm", parts.blocks(settings, mixers, parts.dense, norm, beside=beside))


def tensor_names(block: Block) -> Names:
    mixer = block.mixer
    assert isinstance(mixer, Attention)
    return {
        f"{role}_norm": [
            Stored(
                f"self_attn.{role[0]}_layernorm.norms.{{shard}}.weight",
                shards=tuple(map(str, range(heads))),
                shard_rows=(mixer.head_dim,) * heads,
            )
        ]
        for role, heads in (("query", mixer.heads), ("key", mixer.key_heads))
    }


FAMILY = Family(
    "stablelm",
    describe,
    ("stablelm",),
    ("stablelm",),
    {"layer_norm_eps": 1e-5, "max_position_embeddings": 4096, "num_key_value_heads": 32},
    tensor_names,
    partial(names.gains_by_head, "attn_{}_norm.weight"),
    fixed={"rotary_scaling_factor": 1, "attention_bias": False},
)
