"""Phi-3 and Phi-4: fused projections, and LongRope."""

from functools import partial

from jaxref.architectures import Family, Names, Settings, names, parts
from jaxref.architectures.rope_settings import read_rope, rope_parameters
from jaxref.spec import Block, Rope, Spec


def _rope(settings: Settings) -> Rope:
    if settings.gguf:
        return read_rope(settings, parts.head_dim(settings))
    parameters = rope_parameters(settings, type_aliases={"su": "longrope", "yarn": "longrope"})
    parameters.expect("rope_type", "default", "longrope")
    return read_rope(settings, parts.head_dim(settings), fraction=1.0, parameters=parameters)


def describe(settings: Settings) -> Spec:
    for key, unchanged in (("lm_head_bias", False), ("full_attn_mod", 1), ("interpolate_factor", 1)):
        settings.expect(key, unchanged)
    mixer = parts.attention(settings, _rope(settings), window=settings.optional_whole("sliding_window"))
    if settings.gguf and mixer.window and mixer.window < settings.whole("max_position_embeddings"):
        settings.note("the file's sliding window is applied, although llama.cpp ignores it on this architecture")
    blocks = (Block(mixer, parts.dense(settings, layer), parts.norm(settings)) for layer in settings.layers)
    return parts.decoder(settings, "phi3", blocks)


def tensor_names(block: Block) -> Names:
    return names.fused_qkv("self_attn.qkv_proj.weight", block) | names.fused_gate_up("mlp.gate_up_proj.weight", block)


DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
gguf_names = partial(names.fused_gate_up, "ffn_up.weight")
FAMILY = Family("phi3", describe, ("phi3",), ("phi3",), DEFAULTS, tensor_names, gguf_names)
