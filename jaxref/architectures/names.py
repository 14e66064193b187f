"""The usual tensor names of each format. A bias is found beside its matrix."""

import re
from collections.abc import Callable
from typing import Any

from jaxref.architectures.family import Names, Rows, Stored
from jaxref.layers.declaration import Weight, by_name
from jaxref.spec import Attention, Block, GatedDelta, LatentAttention

# Where the text model's tensors may begin, and where its head then is.
SAFETENSORS_ROOTS = {
    "model.": "lm_head.weight",
    "model.language_model.": "lm_head.weight",
    "language_model.model.": "language_model.lm_head.weight",
    "": "lm_head.weight",
}
# Vision towers, draft heads, and rope frequencies that old checkpoints saved and transformers recomputes.
UNUSED = re.compile(
    r"((model|language_model)\.)*(visual|vision_tower|vision_model|multi_modal_projector|mtp)\..*"
    r"|(v|mm)\..*|.*\.rotary_emb\.inv_freq",
    re.DOTALL,
)
# Only a draft layer has these. A layer past the last that lacks them means that the count of layers is wrong.
DRAFT_MARK = re.compile(r"(nextn|eh_proj|enorm|hnorm|shared_head|embed_tokens)\.")


def weights(**names: str) -> Names:
    return {role: [f"{name}.weight"] for role, name in names.items()}


def combined(*tables: Names) -> Names:
    """Earlier tables are preferred."""
    names: Names = {}
    for table in tables:
        for role, places in table.items():
            names[role] = names.get(role, []) + places
    return names


def feed_forward(pattern: str, role_prefix: str = "") -> Names:
    """`pattern` has "{}" where gate, up or down goes."""
    return {role_prefix + role: [pattern.replace("{}", role)] for role in ("gate", "up", "down")}


def fused_gate_up(
    name: str, block: Block, role_prefix: str = "", *, interleaved: bool = False, transposed: bool = False
) -> Names:
    if (up := by_name(Weight, block.feed_forward.declare(1)).get(f"{role_prefix}up")) is None:
        return {}
    hidden = up.shape[-2]
    sizes, repeats = ((1, 1), hidden) if interleaved else ((hidden, hidden), 1)
    return {
        role_prefix + role: [Stored(name, Rows(sizes, (part,), repeats), transposed)]
        for part, role in enumerate(("gate", "up"))
    }


def _parts(name: str, sizes: tuple[int, ...], *roles: str) -> Names:
    return {role: [Stored(name, Rows(sizes, (part,)))] for part, role in enumerate(roles)}


def _attention(spec: Attention, query: str, fused: str) -> Names:
    key_width = spec.key_heads * spec.head_dim
    if not spec.gate:
        widths = (spec.heads * spec.head_dim, key_width, key_width)
        return combined({"query": [query]}, _parts(fused, widths, "query", "key", "value"))
    # Each head's query rows, then its gate's. In the fused form, the keys and the values follow the last head.
    head = (spec.head_dim, spec.head_dim if spec.gate == "channel" else 1)
    sizes, end = (*head * spec.heads, key_width, key_width), 2 * spec.heads
    names: Names = {
        role: [Stored(query, Rows(head, (part,), spec.heads)), Stored(fused, Rows(sizes, tuple(range(part, end, 2))))]
        for part, role in enumerate(("query", "output_gate"))
    }
    return names | {"key": [Stored(fused, Rows(sizes, (end,)))], "value": [Stored(fused, Rows(sizes, (end + 1,)))]}


def _latent_attention(spec: LatentAttention, fused: str) -> Names:
    sizes, shape = (spec.plain_dim, spec.value_dim), (spec.heads * (spec.plain_dim + spec.value_dim), spec.latent_rank)
    return {
        "key_up": [Stored(fused, Rows(sizes, (0,), spec.heads), transposed_by_head=True, shape=shape)],
        "value_up": [Stored(fused, Rows(sizes, (1,), spec.heads), shape=shape)],
    }


def _gated_delta(spec: GatedDelta, fused_qkvz: str, fused_ba: str) -> Names:
    """The fused forms repeat their parts for each key head."""
    ratio = spec.value_heads // spec.key_heads
    sizes = (spec.key_dim, spec.key_dim, ratio * spec.value_dim, ratio * spec.value_dim)
    return {
        "query_key_value": [Stored(fused_qkvz, Rows(sizes, (0, 1, 2), spec.key_heads))],
        "memory_gate": [Stored(fused_qkvz, Rows(sizes, (3,), spec.key_heads))],
        "beta": [Stored(fused_ba, Rows((ratio, ratio), (0,), spec.key_heads))],
        "step_size": [Stored(fused_ba, Rows((ratio, ratio), (1,), spec.key_heads))],
    }


def _joined_gated_delta(spec: GatedDelta) -> Names:
    """GGUF's converter lays whole projections end to end."""
    values = spec.value_heads * spec.value_dim
    widths, heads = (2 * spec.key_heads * spec.key_dim + values, values), (spec.value_heads,) * 2
    return _parts("attn_qkv_gate.weight", widths, "query_key_value", "memory_gate") | _parts(
        "ssm_beta_alpha.weight", heads, "beta", "step_size"
    )


# For each kind of mixer, the names that depend on its sizes.
SAFETENSORS_MIXERS: dict[type, Callable[[Any], Names]] = {
    Attention: lambda mixer: _attention(mixer, "self_attn.q_proj.weight", "self_attn.qkv_proj.weight"),
    LatentAttention: lambda mixer: (
        _latent_attention(mixer, "self_attn.kv_b_proj.weight")
        | weights(query="self_attn.q_b_proj" if mixer.query_rank else "self_attn.q_proj")
    ),
    GatedDelta: lambda mixer: (
        _gated_delta(mixer, "linear_attn.in_proj_qkvz.weight", "linear_attn.in_proj_ba.weight")
        | {"convolution": [Stored("linear_attn.conv1d.weight", depthwise=True)]}
    ),
}
GGUF_MIXERS: dict[type, Callable[[Any], Names]] = {
    Attention: lambda mixer: _attention(mixer, "attn_q.weight", "attn_qkv.weight"),
    LatentAttention: lambda mixer: (
        _latent_attention(mixer, "attn_kv_b.weight") | weights(query="attn_q_b" if mixer.query_rank else "attn_q")
    ),
    GatedDelta: lambda mixer: combined(
        _gated_delta(mixer, "ssm_in.weight", "ssm_ba.weight"), _joined_gated_delta(mixer)
    ),
}


def safetensors_names(block: Block) -> Names:
    mixer_names = SAFETENSORS_MIXERS.get(type(block.mixer), lambda _: {})(block.mixer)
    plain = weights(
        mixer_norm="input_layernorm",
        mixer_output_norm="post_attention_layernorm",
        ffn_norm="pre_feedforward_layernorm" if block.output_norms else "post_attention_layernorm",
        ffn_output_norm="post_feedforward_layernorm",
        key="self_attn.k_proj",
        value="self_attn.v_proj",
        output="self_attn.o_proj",
        query_norm="self_attn.q_norm",
        key_norm="self_attn.k_norm",
        query_down="self_attn.q_a_proj",
        query_latent_norm="self_attn.q_a_layernorm",
        latent="self_attn.kv_a_proj_with_mqa",
        latent_norm="self_attn.kv_a_layernorm",
        query_key_value="linear_attn.in_proj_qkv",
        memory_gate="linear_attn.in_proj_z",
        beta="linear_attn.in_proj_b",
        step_size="linear_attn.in_proj_a",
        memory_norm="linear_attn.norm",
        memory_output="linear_attn.out_proj",
        router="mlp.gate",
        shared_weight="mlp.shared_expert_gate",
    )
    return combined(
        plain,
        mixer_names,
        {"sinks": ["self_attn.sinks"], "decay_rate": ["linear_attn.A_log"], "step_size_bias": ["linear_attn.dt_bias"]},
        {"selection_bias": ["mlp.gate.e_score_correction_bias", "mlp.e_score_correction_bias"]},
        feed_forward("mlp.{}_proj.weight"),
        feed_forward("mlp.shared_expert.{}_proj.weight", "shared_"),
        feed_forward("mlp.shared_experts.{}_proj.weight", "shared_"),
        feed_forward("mlp.experts.{expert}.{}_proj.weight", "expert_"),
        fused_gate_up("mlp.experts.gate_up_proj", block, "expert_"),
        {"expert_down": ["mlp.experts.down_proj"]},
    )


def gguf_names(block: Block) -> Names:
    mixer_names = GGUF_MIXERS.get(type(block.mixer), lambda _: {})(block.mixer)
    plain = weights(
        mixer_norm="attn_norm",
        mixer_output_norm="post_attention_norm",
        ffn_norm="ffn_norm",
        ffn_output_norm="post_ffw_norm",
        key="attn_k",
        value="attn_v",
        output="attn_output",
        query_norm="attn_q_norm",
        key_norm="attn_k_norm",
        sinks="attn_sinks",
        query_down="attn_q_a",
        query_latent_norm="attn_q_a_norm",
        latent="attn_kv_a_mqa",
        latent_norm="attn_kv_a_norm",
        key_up="attn_k_b",
        value_up="attn_v_b",
        query_key_value="attn_qkv",
        memory_gate="attn_gate",
        convolution="ssm_conv1d",
        beta="ssm_beta",
        step_size="ssm_alpha",
        memory_norm="ssm_norm",
        memory_output="ssm_out",
        router="ffn_gate_inp",
    )
    return combined(
        plain,
        mixer_names,
        {} if block.output_norms else weights(ffn_norm="post_attention_norm"),
        {"decay_rate": ["ssm_a"], "step_size_bias": ["ssm_dt.bias", "ssm_dt"], "selection_bias": ["exp_probs_b.bias"]},
        {"shared_weight": [Stored("ffn_gate_inp_shexp.weight", squeezable=True)]},
        feed_forward("ffn_{}_shexp.weight", "shared_"),
        feed_forward("ffn_{}_exps.weight", "expert_"),
        fused_gate_up("ffn_gate_up_exps.weight", block, "expert_"),
        feed_forward("ffn_{}.{expert}.weight", "expert_"),  # the first Mixtral files
        feed_forward("ffn_{}.weight"),
    )
