"""Nemotron-H and Nemotron 3: each block is one layer, of Mamba-2, attention without rope, squared ReLUs or experts."""

from dataclasses import replace

from jaxref.architectures import Family, Names, Settings, names, parts
from jaxref.architectures.families import mamba2
from jaxref.architectures.settings import MOST_LAYERS
from jaxref.spec import Block, Experts, FeedForward, Norm, Spec

MAMBA, ATTENTION, DENSE, ROUTED = "M*-E"
LETTERS = {
    "linear_attention": MAMBA, "mamba": MAMBA, "full_attention": ATTENTION, "attention": ATTENTION,
    "mlp": DENSE, "moe": ROUTED,
}  # fmt: skip
GGUF_MARKS = {
    ATTENTION: ("attn_q.weight", "attn_output.weight"),
    DENSE: ("ffn_up.weight", "ffn_down.weight"),
    ROUTED: ("ffn_gate_inp.weight", "ffn_up_exps.weight"),
}
KEYS = mamba2.Keys("mamba_num_heads", "mamba_head_dim", key_dim="ssm_state_size", activation="mamba_hidden_act")
HARMLESS = (
    "expand", "num_logits_to_keep", "use_mamba_kernels", "mamba_ssm_cache_dtype", "moe_shared_expert_overlap",
    "mtp_layers_block_type", "mtp_hybrid_override_pattern", "mamba_expand", "mamba_chunk_size", "mamba_dt_min",
    "mamba_dt_max", "mamba_dt_init_floor",
)  # fmt: skip
# Those of the kinds of layer that a model may lack.
OF_SOME_LAYERS = (
    "intermediate_size", "mlp_bias", "mlp_hidden_act", "moe_intermediate_size", "moe_shared_expert_intermediate_size",
    "shared_expert_intermediate_size", "moe_latent_size", "n_routed_experts", "num_local_experts", "expert_count",
    "n_shared_experts", "num_experts_per_tok", "norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group",
)  # fmt: skip


SPELLINGS = {
    "n_groups": "mamba_n_groups",
    "conv_kernel": "mamba_d_conv",
    "time_step_limit": "mamba_dt_limit",
    "use_conv_bias": "mamba_conv_bias",
    "layers_block_type": "layer_types",
}


def _pass_over_idle_keys(settings: Settings) -> None:
    settings.ignore(*mamba2.HARMLESS, *HARMLESS)
    settings.repeat_of("use_bias", "mamba_proj_bias")
    settings.repeat_of("layer_norm_epsilon", "norm_eps", "rms_norm_eps")
    settings.repeat_of("head_dim", "attention_head_dim")
    settings.repeat_of("num_key_value_heads", "num_query_groups")
    settings.repeat_of("n_groups", "mamba_num_groups")
    settings.repeat_of("ssm_state_size", "mamba_state_dim")
    if window := settings.optional_whole("sliding_window"):
        settings.idle_up_to("sliding_window", window)
    for key in ("sliding_window", "attention_bias"):
        if settings.raw(key):
            settings.note(f"{key} is not applied, as in transformers")


def _pattern(settings: Settings) -> str:
    """A letter for each layer."""
    if settings.gguf:
        settings.ignore("attention.recurrent_layers")
        return "".join(
            next((kind for kind, marks in GGUF_MARKS.items() if mamba2.has_any(settings, layer, marks)), MAMBA)
            for layer in settings.layers
        )
    key, types = "layers_block_type", settings.raw("layers_block_type")
    if types is None:
        key = "hybrid_override_pattern"
        if not isinstance(pattern := settings.raw(key), str) or set(pattern) - set(LETTERS.values()):
            raise settings.invalid(key, "a letter for each layer, from 'M', '*', '-' and 'E'")
    elif isinstance(types, list) and all(kind in list(LETTERS) for kind in types):
        pattern = "".join(LETTERS[kind] for kind in types)
        settings.yields_to("hybrid_override_pattern", settings.name(key), pattern)
    else:
        raise settings.unsupported(key, f"handled is a list of {', '.join(map(repr, LETTERS))}")
    if not 0 < len(pattern) <= MOST_LAYERS:
        raise settings.invalid(key, f"for 1 to {MOST_LAYERS} layers")
    settings.yields_to("num_hidden_layers", "the number of layers listed", len(pattern))
    return pattern


def _ungated(settings: Settings, hidden: int, gguf_bias: str) -> FeedForward:
    activation, bias = parts.activation(settings, "mlp_hidden_act", "relu2"), parts.has(settings, "mlp_bias", gguf_bias)
    return FeedForward(hidden, activation, bias, gated=False)


def _dense(settings: Settings, layer: int) -> FeedForward:
    """In a GGUF that also has keys for experts, only the tensor has the width."""
    up = settings.tensors.get(f"blk.{layer}.ffn_up.weight") if settings.given("expert_count") else None
    return _ungated(
        settings, up.shape[0] if up and up.shape else settings.of_layer("intermediate_size", layer), "ffn_up.bias"
    )


def _experts(settings: Settings, layer: int) -> Experts:
    key = "shared_expert_intermediate_size" if settings.gguf else "moe_shared_expert_intermediate_size"
    shared = _ungated(settings, settings.whole(key), "ffn_up_shexp.bias")
    routed, latent = parts.experts(settings, layer), settings.optional_whole("moe_latent_size")
    routed = replace(
        routed,
        expert=replace(shared, hidden=routed.expert.hidden, bias=False),
        scoring="sigmoid",
        normalise=settings.flag("norm_topk_prob"),
        scale=parts.routed_scale(settings),
        selection_bias=True,
        shared=shared,
        latent=latent,
        latent_bias=bool(latent) and shared.bias,
    )
    return parts.with_groups(settings, routed, scored_by=2)


def describe(settings: Settings) -> Spec:
    if not settings.gguf:
        _pass_over_idle_keys(settings)
    settings.ignore(*OF_SOME_LAYERS)
    in_gguf = "rms_norm_eps" if settings.given("rms_norm_eps") else "attention.layer_norm_epsilon"
    norm = Norm(settings.number(in_gguf if settings.gguf else "layer_norm_epsilon", zero=True))
    attention = mamba2.attention_among_them(settings)
    attention = attention if settings.gguf else replace(attention, qkv_bias=False, output_bias=False)
    mixers = {MAMBA: mamba2.mamba(settings, KEYS, norm), ATTENTION: attention}
    feed_forwards = {DENSE: _dense, ROUTED: _experts}
    blocks = (
        Block(mixers[kind], None, norm) if kind in mixers else Block(None, feed_forwards[kind](settings, layer), norm)
        for layer, kind in enumerate(_pattern(settings))
    )
    spec = parts.decoder(settings, "nemotron_h", blocks)
    # transformers never ties this family's head.
    return spec if settings.gguf else replace(spec, head=replace(spec.head, tied=False))


def tensor_names(block: Block) -> Names:
    attention = {role: f"mixer.{role[0]}_proj" for role in ("query", "key", "value", "output")}
    return names.combined(
        mamba2.mamba_names("mixer", block.mixer),
        names.weights(mixer_norm="norm", ffn_norm="norm", router="mixer.gate", **attention),
        names.weights(to_latent="mixer.fc1_latent_proj", from_latent="mixer.fc2_latent_proj"),
        {"selection_bias": ["mixer.gate.e_score_correction_bias"]},
        names.feed_forward("mixer.{}_proj.weight"),
        names.feed_forward("mixer.shared_experts.{}_proj.weight", "shared_"),
        names.feed_forward("mixer.experts.{expert}.{}_proj.weight", "expert_"),
        names.feed_forward("mixer.experts.{}_proj", "expert_"),
    )


def gguf_names(block: Block) -> Names:
    own = names.weights(ffn_norm="attn_norm", to_latent="ffn_latent_down", from_latent="ffn_latent_up")
    return mamba2.gguf_names(block) | own


DEFAULTS = mamba2.COMMON_DEFAULTS | {
    "max_position_embeddings": 4096,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "use_bias": False,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}
ARCHITECTURES = ("nemotron_h", "nemotron_h_moe")
FAMILY = Family(
    "nemotron_h",
    describe,
    ("nemotron_h",),
    ARCHITECTURES,
    DEFAULTS,
    tensor_names,
    gguf_names,
    frame=mamba2.FRAME,
    spellings=SPELLINGS,
)
