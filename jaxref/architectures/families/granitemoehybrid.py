"""Granite 4: Mamba-2 among attention, with a shared feed-forward layer and, in some models, experts beside it."""

from dataclasses import replace

from jaxref.architectures import Family, Names, Settings, names, parts
from jaxref.architectures.families import granite, granitemoe, llama, mamba2
from jaxref.layers.declaration import Layer
from jaxref.spec import Attention, Block, FeedForward, Spec

MAMBA_TYPES = ("linear_attention", "mamba")
KEYS = mamba2.Keys(
    *("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv", "hidden_act"),
    *("mamba_proj_bias", "mamba_conv_bias", "mamba_proj_bias"),
)


def _attention(settings: Settings) -> Attention:
    if settings.gguf:
        turns = settings.flag("rope.scaling.finetuned", True)
    else:
        turns = settings.choice("position_embedding_type", ("nope", "rope"), "nope") == "rope"
    return llama.attention(settings) if turns else mamba2.attention_among_them(settings)


def _recurrent_layers(settings: Settings) -> list[bool]:
    if settings.gguf:
        settings.ignore("attention.recurrent_layers")
        recurrent = [mamba2.has_any(settings, layer) for layer in settings.layers]
        if not any(recurrent) and not settings.given("num_key_value_heads"):
            raise settings.invalid("num_key_value_heads", "above 0: the converter took every layer for Mamba")
        return recurrent
    key = "layers_block_type" if settings.given("layers_block_type") else "layer_types"
    settings.repeat_of(key, "layer_types")
    types = settings.layer_types((*MAMBA_TYPES, parts.FULL, "attention"), lambda _: MAMBA_TYPES[0], key)
    return [kind in MAMBA_TYPES for kind in types]


def _feed_forward(settings: Settings, layer: int) -> Layer:
    key = "shared_expert_intermediate_size" if settings.gguf else "shared_intermediate_size"
    hidden = settings.optional_whole(key) if settings.gguf else settings.whole(key)
    shared = FeedForward(hidden, parts.activation(settings)) if hidden else None
    if settings.optional_whole("expert_count" if settings.gguf else "num_local_experts"):
        return parts.experts(settings, layer, "intermediate_size", shared=shared)
    settings.ignore("intermediate_size", "num_experts_per_tok")
    return shared or parts.dense(settings, layer)


def describe(settings: Settings) -> Spec:
    settings.ignore("mamba_chunk_size", "time_step_min", "time_step_max")
    settings.expect("normalization_function", "rmsnorm")
    scale, embedding, residual, divisor = granite.multipliers(settings)
    norm, attention = parts.norm(settings), _attention(settings)
    attention = replace(attention, scale=scale or attention.scale)
    inner = None if settings.gguf else settings.whole("mamba_expand") * settings.whole("hidden_size")
    mamba = mamba2.mamba(settings, KEYS, norm, inner)
    blocks = (
        Block(mamba if recurrent else attention, _feed_forward(settings, layer), norm, scale=residual or 1.0)
        for layer, recurrent in enumerate(_recurrent_layers(settings))
    )
    return parts.decoder(settings, "granitemoehybrid", blocks, embedding or 1.0, divisor=divisor or 1.0)


def tensor_names(block: Block) -> Names:
    return names.combined(
        mamba2.mamba_names("mamba", block.mixer),
        granitemoe.tensor_names(block),
        *(names.fused_gate_up("shared_mlp.input_linear.weight", block, prefix) for prefix in ("", "shared_")),
        names.weights(down="shared_mlp.output_linear", shared_down="shared_mlp.output_linear"),
    )


MAMBA_DEFAULTS = {
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
}
DEFAULTS = granitemoe.DEFAULTS | MAMBA_DEFAULTS | {"num_local_experts": 8, "shared_intermediate_size": 1024}
FAMILY = Family(
    "granitemoehybrid", describe, ("granitemoehybrid",), ("granitehybrid",), DEFAULTS, tensor_names, mamba2.gguf_names
)
