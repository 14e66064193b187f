"""Kimi Linear: the delta rule with a decay for each channel, among latent attention without rope."""

from dataclasses import replace

from jaxref.architectures import Family, Names, Settings, Stored, names, parts
from jaxref.architectures.families import deepseek_v3, lfm2, olmo_hybrid
from jaxref.architectures.families.qwen3_5 import LINEAR, MOST_TAPS
from jaxref.spec import Block, ChannelDelta, Experts, LatentAttention, Norm, Spec

SPELLINGS = {
    "max_position_embeddings": "model_max_length",
    "norm_topk_prob": "moe_renormalize",
    "n_group": "num_expert_group",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
}


def latent_attention(settings: Settings) -> LatentAttention:
    parts.ignore_rope(settings)
    settings.ignore("head_dim", "qk_head_dim", "attention.value_length")  # transformers derives them again
    settings.expect("mla_use_nope", True)
    heads, rank = settings.whole("num_attention_heads", most=parts.MOST_HEADS), settings.whole("kv_lora_rank")
    if settings.gguf:
        shared, value_dim = (
            settings.whole("rope.dimension_count", least=0),
            settings.whole("attention.value_length_mla"),
        )
        plain_dim = settings.whole("attention.key_length_mla", least=shared + 1) - shared
    else:
        shared = settings.whole("qk_rope_head_dim", least=0)
        plain_dim, value_dim = settings.whole("qk_nope_head_dim"), settings.whole("v_head_dim")
    settings.expect("num_key_value_heads", *([1] if settings.gguf else []), heads)
    # transformers leaves the latents' norms at their default epsilon, whatever the config says.
    norm, bias = (
        parts.norm(settings) if settings.gguf else Norm(1e-6),
        parts.has(settings, "attention_bias", "attn_output.bias"),
    )
    sizes = heads, settings.optional_whole("q_lora_rank"), rank, plain_dim, value_dim
    return LatentAttention(*sizes, (plain_dim + shared) ** -0.5, None, norm, bias, unturned_dim=shared)


def channel_delta(settings: Settings) -> ChannelDelta:
    if settings.gguf:
        # llama.cpp takes attention's count of heads, which is the same in every release.
        betas = (info.shape for name, info in settings.tensors.items() if name.endswith(".ssm_beta.weight"))
        heads = next((shape[0] for shape in betas if shape), settings.whole("num_attention_heads"))
        size, taps = settings.whole("kda.head_dim"), settings.whole("ssm.conv_kernel", most=MOST_TAPS)
    else:
        section = settings.within("linear_attn_config")
        heads = section.whole("num_heads", settings.whole("linear_num_heads"), most=parts.MOST_HEADS)
        size = section.whole("head_dim", settings.whole("linear_head_dim"), most=parts.WIDEST_HEAD)
        taps = section.whole("short_conv_kernel_size", settings.whole("linear_conv_kernel_dim"), most=MOST_TAPS)
    activation = parts.activation(settings)
    return ChannelDelta(heads, heads, size, size, taps, activation, "sigmoid", "grouped", not settings.gguf, apart=True)


def _recurrent_layers(settings: Settings) -> list[bool]:
    """A release lists the layers of each kind, counting from 1."""
    if settings.gguf:
        return settings.layer_flags("attention.recurrent_layers") or [False for _ in settings.layers]
    section = settings.within("linear_attn_config")
    full, linear = section.wholes("full_attn_layers"), section.wholes("kda_layers")
    if settings.given("layer_types") or full is None or linear is None:
        types = settings.layer_types((LINEAR, parts.FULL), lambda at: parts.FULL if at and at % 4 == 0 else LINEAR)
        return [kind == LINEAR for kind in types]
    if sorted(full + linear) != [layer + 1 for layer in settings.layers]:
        raise section.invalid("kda_layers", f"those of layers 1 to {len(settings.layers)} that full_attn_layers lacks")
    return [layer + 1 in linear for layer in settings.layers]


def experts(settings: Settings, layer: int) -> Experts:
    for key, value in (("moe_router_activation_func", "sigmoid"), ("moe_layer_freq", 1), ("use_grouped_topk", True)):
        settings.expect(key, value)
    routed = deepseek_v3.biased_experts(settings, layer, deepseek_v3.GGUF_SIGMOID)
    return replace(routed, normalise=settings.flag("norm_topk_prob", True))


def describe(settings: Settings) -> Spec:
    delta, attention = channel_delta(settings), latent_attention(settings)
    mixers = (delta if recurrent else attention for recurrent in _recurrent_layers(settings))
    blocks = parts.blocks(settings, mixers, parts.dense_or_routed(settings, experts), parts.norm(settings))
    return parts.decoder(settings, "kimi_linear", blocks)


def _decay_names(delta: ChannelDelta, module: str) -> Names:
    return names.weights(step_size_down=f"{module}.f_a_proj", step_size=f"{module}.f_b_proj") | {
        "step_size_bias": [f"{module}.dt_bias"],
        "decay_rate": [Stored(f"{module}.A_log", shape=(1, 1, delta.value_heads, 1))],
    }


def tensor_names(block: Block) -> Names:
    """Saving moves a dense layer under block_sparse_moe too."""
    moe = "block_sparse_moe"
    by_expert = {f"expert_{role}": f"{moe}.experts.{{expert}}.{name}" for role, name in lfm2.MATRICES.items()}
    own = names.combined(
        names.weights(router=f"{moe}.gate", **by_expert),
        {"selection_bias": [f"{moe}.gate.e_score_correction_bias"]},
        names.feed_forward(f"{moe}.shared_experts.{{}}_proj.weight", "shared_"),
        *(names.feed_forward(f"{module}.{{}}_proj.weight") for module in ("mlp", moe)),
    )
    return names.combined(own, delta_names(block.mixer)) if isinstance(block.mixer, ChannelDelta) else own


def delta_names(delta: ChannelDelta) -> Names:
    gates = names.weights(memory_gate_down="self_attn.g_a_proj", memory_gate="self_attn.g_b_proj")
    decays = (_decay_names(delta, module) for module in ("self_attn", "self_attn.forget_gate"))
    return names.combined(olmo_hybrid.apart_names("self_attn", delta), gates, *decays)


def gguf_names(block: Block) -> Names:
    if not isinstance(delta := block.mixer, ChannelDelta):
        return {}
    return names.combined(
        names.weights(query="attn_q", key="attn_k", value="attn_v", memory_output="attn_output"),
        names.split("attn_qkv.weight", tuple(delta.inputs.values()), *delta.inputs),
        names.weights(step_size_down="ssm_f_a", step_size="ssm_f_b", memory_gate_down="ssm_g_a", memory_gate="ssm_g_b"),
        {"convolution": [olmo_hybrid.three_convolutions("ssm_conv1d_{shard}.weight", delta)]},
        {"decay_rate": [Stored("ssm_a", shape=(1, 1, delta.value_heads, 1), squeezable=True)]},
    )


DEFAULTS = deepseek_v3.COMMON_DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 1048576,
    "q_lora_rank": None,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.446,
    "linear_head_dim": 128,
    "linear_num_heads": 32,
    "linear_conv_kernel_dim": 4,
}
FAMILY = Family(
    "kimi_linear", describe, ("kimi_linear",), ("kimi-linear",), DEFAULTS, tensor_names, gguf_names, spellings=SPELLINGS
)
