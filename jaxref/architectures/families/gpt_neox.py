"""GPT-NeoX and Pythia: attention beside the feed-forward layer, each behind its own LayerNorm."""

from jaxref.architectures import Family, Frame, Names, Settings, names, parts
from jaxref.architectures.rope_settings import merged_rope, read_rope
from jaxref.layers.block import Beside
from jaxref.spec import Block, Rope, Spec


def _rope(settings: Settings) -> Rope:
    if settings.gguf:
        settings.note("GGUF does not store the activation; it is the exact GELU of Pythia, where llama.cpp has tanh's")
        return read_rope(settings, parts.head_dim(settings))
    key = "rope_scaling" if settings.given("rope_scaling") else "rope_parameters"
    spellings = ("", {"rotary_emb_base": settings.raw("rotary_emb_base")}), (f"{key}.", settings.section(key))
    parameters = merged_rope(settings, *spellings, prefix=f"{key}.", base_key="rotary_emb_base")
    fraction = parameters.number("partial_rotary_factor", settings.number("rotary_pct", 0.25))
    rope = read_rope(settings, parts.head_dim(settings), fraction=fraction, parameters=parameters)
    settings.yields_to("rope_theta", "rotary_emb_base", rope.base, by_default=not parameters.given("rope_theta"))
    stated = parameters.given("partial_rotary_factor") or settings.given("rotary_pct")
    settings.yields_to("partial_rotary_factor", "rotary_pct", fraction, by_default=not stated)
    return rope


def describe(settings: Settings) -> Spec:
    mixer, norm = parts.attention(settings, _rope(settings)), parts.layer_norm(settings)
    settings.expect("num_key_value_heads", mixer.heads)
    parallel: Beside | None = "same_stream" if settings.flag("use_parallel_residual", True) else None
    widths = (settings.of_layer("intermediate_size", layer) for layer in settings.layers)
    blocks = (Block(mixer, parts.ungated(settings, each, default="gelu"), norm, beside=parallel) for each in widths)
    return parts.decoder(settings, "gpt_neox", blocks)


def tensor_names(block: Block) -> Names:
    plain = names.weights(output="attention.dense", up="mlp.dense_h_to_4h", down="mlp.dense_4h_to_h")
    return plain | names.fused_qkv("attention.query_key_value.weight", block, by_head=True)


DEFAULTS = {"layer_norm_eps": 1e-5, "max_position_embeddings": 2048, "attention_bias": True}
FRAME = Frame(
    roots=("gpt_neox.", ""),
    embeddings=("embed_in",),
    heads=("embed_out", "lm_head"),
    names=names.weights(norm="final_layer_norm"),
    buffers=(".attention.bias", ".attention.masked_bias"),
)
FAMILY = Family("gpt_neox", describe, ("gpt_neox",), ("gptneox",), DEFAULTS, tensor_names, frame=FRAME)
