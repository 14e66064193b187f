"""Phi-3.5-MoE: LayerNorm, and routing by a sparse mixer."""

from dataclasses import replace

from jaxref.architectures import Family, Names, Settings, names, parts, read_rope
from jaxref.architectures.families import mixtral
from jaxref.architectures.rope_settings import rope_parameters
from jaxref.layers.declaration import fields_of
from jaxref.layers.sparse_mixer import SparseMixer
from jaxref.spec import Block, Experts, LayerNorm, LongRopeScaling, Rope, Spec, TableScaling


def _rope(settings: Settings) -> Rope:
    if settings.gguf:
        return parts.rope(settings)
    parameters = rope_parameters(settings)
    parameters.expect("rope_type", "default", "longrope")
    rope = read_rope(settings, parts.head_dim(settings), base=1e6, parameters=parameters)
    if not isinstance(scaling := rope.scaling, LongRopeScaling):
        return rope
    if scaling.long != scaling.short:
        settings.note("long_factor is not applied, as in transformers. The authors' code applies it in a long context")
    short, long = parameters.number("short_mscale"), parameters.number("long_mscale")
    if short == long:
        return replace(rope, scaling=TableScaling(scaling.short), gain=short)
    return replace(rope, scaling=replace(scaling, long=scaling.short), gain=short, long_gain=long)


def _experts(settings: Settings, layer: int) -> Experts:
    settings.expect("num_experts_per_tok", 2)  # transformers chooses two, whatever the config says
    routed = parts.experts(settings, layer, "intermediate_size", scoring="logits")
    return SparseMixer(**fields_of(routed), jitter=settings.number("router_jitter_noise", 0.01, zero=True))


def describe(settings: Settings) -> Spec:
    if settings.gguf:
        settings.note(
            "this has the model's LayerNorm and sparse mixer, where llama.cpp has an RMS norm and a plain softmax"
        )
    mixers = [parts.attention(settings, _rope(settings), window=settings.optional_whole("sliding_window"))] * len(
        settings.layers
    )
    blocks = parts.blocks(settings, mixers, _experts, LayerNorm(parts.norm(settings).epsilon))
    biased = "output.bias" in settings.tensors if settings.gguf else settings.flag("lm_head_bias")
    return parts.decoder(settings, "phimoe", blocks, bias=biased)


def tensor_names(block: Block) -> Names:
    return names.combined(mixtral.tensor_names(block), names.weights(router="mlp.router"))


FAMILY = Family(
    "phimoe", describe, ("phimoe",), ("phimoe",), mixtral.DEFAULTS, tensor_names, harmless=("input_jitter_noise",)
)
