"""The usual tensor names of each format. A bias is found beside its matrix."""

import re

from jaxref.architectures.family import Names, Rows, Stored
from jaxref.layers.declaration import Weight, by_name
from jaxref.spec import Block

# Not of the text model: towers, draft heads, and rope frequencies that old checkpoints saved.
UNUSED = re.compile(
    r"((model|language_model)\.)*(visual|vision_tower|vision_model|multi_modal_projector|mm_projector|mtp(_\w+)?)\..*"
    r"|(model\.)?(audio_tower|embed_audio|embed_vision|vision_(adapter|projection|embedder))\..*"
    r"|(patch_merge_mlp|vit_large_projector)\..*"
    r"|(v|mm)\..*|.*\.rotary_emb\.inv_freq",
    re.DOTALL,
)
# Only a draft layer has these. A layer past the last that lacks them means that the count of layers is wrong.
DRAFT_MARK = re.compile(r"(nextn|eh_proj|enorm|hnorm|shared_head|embed_tokens)\.")
# The roles that have a plain weight in both formats: its name in safetensors, and in GGUF.
PLAIN_NAMES = {
    "mixer_norm": ("input_layernorm", "attn_norm"),
    "mixer_output_norm": ("post_attention_layernorm", "post_attention_norm"),
    "ffn_output_norm": ("post_feedforward_layernorm", "post_ffw_norm"),
    "key": ("self_attn.k_proj", "attn_k"),
    "value": ("self_attn.v_proj", "attn_v"),
    "output": ("self_attn.o_proj", "attn_output"),
    "query_norm": ("self_attn.q_norm", "attn_q_norm"),
    "key_norm": ("self_attn.k_norm", "attn_k_norm"),
    "query_down": ("self_attn.q_a_proj", "attn_q_a"),
    "query_latent_norm": ("self_attn.q_a_layernorm", "attn_q_a_norm"),
    "latent": ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    "latent_norm": ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    "query_key_value": ("linear_attn.in_proj_qkv", "attn_qkv"),
    "memory_gate": ("linear_attn.in_proj_z", "attn_gate"),
    "beta": ("linear_attn.in_proj_b", "ssm_beta"),
    "step_size": ("linear_attn.in_proj_a", "ssm_alpha"),
    "memory_norm": ("linear_attn.norm", "ssm_norm"),
    "memory_output": ("linear_attn.out_proj", "ssm_out"),
    "output_gate": ("self_attn.gate_proj", "attn_gate"),
    "router": ("mlp.gate", "ffn_gate_inp"),
}
QKV = "query", "key", "value"
# Where each format keeps the tensors that are a `Constant`.
CONSTANTS: dict[str, dict[str, list[Stored]]] = {
    "safetensors": {
        "hashed_routes": [Stored("ffn.gate.tid2eid"), Stored("mlp.gate.tid2eid"), Stored("ffn_gate_tid2eid.weight")],
        "ngram_moduli": [Stored("ple.ple_embedding.ngram_heads_vocab_sizes")],
        "ngram_offsets": [Stored("ple.ple_embedding.ngram_heads_offsets")],
        "ngram_multipliers": [Stored("ple.ple_embedding.layer_multipliers")],
        "xielu_beta": [Stored("mlp.act_fn.beta")],
        "xielu_epsilon": [Stored("mlp.act_fn.eps")],
    },
    "gguf": {
        "hashed_routes": [Stored("ffn_gate_tid2eid.weight")],
        "rope_divisors": [Stored("rope_freqs.weight", outside=True)],
        "short_divisors": [Stored("rope_factors_short.weight", outside=True)],
        "long_divisors": [Stored("rope_factors_long.weight", outside=True)],
    },
}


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


def _weights_of(block: Block) -> dict[str, Weight]:
    return by_name(Weight, block.declare(1))


def fused_gate_up(
    name: str, block: Block, role_prefix: str = "", *, interleaved: bool = False, transposed: bool = False
) -> Names:
    if (up := _weights_of(block).get(f"{role_prefix}up")) is None:
        return {}
    hidden = up.shape[-2]
    sizes, repeats = ((1, 1), hidden) if interleaved else ((hidden, hidden), 1)
    gate, up_half = (Stored(name, Rows(sizes, (part,), repeats), transposed) for part in (0, 1))
    return {f"{role_prefix}gate": [gate], f"{role_prefix}up": [up_half]}


def split(name: str, sizes: tuple[int, ...], *roles: str) -> Names:
    """A tensor whose rows are those of each role in turn."""
    return {role: [Stored(name, Rows(sizes, (part,)))] for part, role in enumerate(roles)}


def fused_qkv(name: str, block: Block, *, by_head: bool = False, transposed: bool = False) -> Names:
    """`by_head`, each head's three parts lie together."""
    parts = [_weights_of(block)[role] for role in QKV]
    repeats = parts[1].heads if by_head else 1
    sizes = tuple(each.shape[0] // repeats for each in parts)
    return {role: [Stored(name, Rows(sizes, (part,), repeats), transposed)] for part, role in enumerate(QKV)}


def gains_by_head(name: str, block: Block) -> Names:
    """The norms of q and k, where they are stored with a row for each head. `name` has "{}" where q or k goes."""
    heads = {role: _weights_of(block)[role] for role in QKV[:2]}
    shapes = {role: (each.heads, each.shape[0] // each.heads) for role, each in heads.items()}
    return {f"{role}_norm": [Stored(name.format(role[0]), shape=shape)] for role, shape in shapes.items()}


def _queries(block: Block, gguf: bool) -> Names:
    """They may be alone, or lie with their gate, or with the keys and the values too."""
    if "query" not in (declared := _weights_of(block)):
        return {}
    query = "attn_q.weight" if gguf else "self_attn.q_proj.weight"
    fused = "attn_qkv.weight" if gguf else "self_attn.qkv_proj.weight"
    rows, heads = {role: declared[role].shape[0] if role in declared else 0 for role in QKV}, declared["query"].heads
    if "query_down" in declared:
        return weights(query="attn_q_b" if gguf else "self_attn.q_b_proj")
    if not getattr(getattr(block.mixer, "gate", None), "with_queries", False):
        return combined({"query": [query]}, split(fused, tuple(rows.values()), *QKV))
    # Each head's query rows, then its gate's. In the fused form, the keys and the values follow the last head.
    head = rows["query"] // heads, declared["output_gate"].shape[0] // heads
    sizes, end = (*head * heads, rows["key"], rows["value"]), 2 * heads
    names: Names = {
        role: [Stored(query, Rows(head, (part,), heads)), Stored(fused, Rows(sizes, tuple(range(part, end, 2))))]
        for part, role in enumerate(("query", "output_gate"))
    }
    return names | {"key": [Stored(fused, Rows(sizes, (end,)))], "value": [Stored(fused, Rows(sizes, (end + 1,)))]}


def _from_latent(declared: dict[str, Weight], gguf: bool) -> Names:
    """One tensor holds each head's rows for its key, and then those for its value."""
    if "key_up" not in declared:
        return {}
    fused = "attn_kv_b.weight" if gguf else "self_attn.kv_b_proj.weight"
    (heads, rank, key_dim), value_dim = declared["key_up"].shape, declared["value_up"].shape[1]
    sizes, shape = (key_dim, value_dim), (heads * (key_dim + value_dim), rank)
    return {
        "key_up": [Stored(fused, Rows(sizes, (0,), heads), transposed_by_head=True, shape=shape)],
        "value_up": [Stored(fused, Rows(sizes, (1,), heads), shape=shape)],
    }


def _into_memory(declared: dict[str, Weight], gguf: bool) -> Names:
    """The fused forms repeat their parts for each key head."""
    names: Names = {
        "convolution": ["ssm_conv1d.weight" if gguf else Stored("linear_attn.conv1d.weight", depthwise=True)]
    }
    if "query_key_value" not in declared:
        return names
    fused_qkvz = "ssm_in.weight" if gguf else "linear_attn.in_proj_qkvz.weight"
    fused_ba = "ssm_ba.weight" if gguf else "linear_attn.in_proj_ba.weight"
    heads = declared["query_key_value"].heads
    inputs, values, betas = (declared[role].shape[0] for role in ("query_key_value", "memory_gate", "beta"))
    sizes = (*[(inputs - values) // (2 * heads)] * 2, *[values // heads] * 2)
    names |= {
        "query_key_value": [Stored(fused_qkvz, Rows(sizes, (0, 1, 2), heads))],
        "memory_gate": [Stored(fused_qkvz, Rows(sizes, (3,), heads))],
        "beta": [Stored(fused_ba, Rows((betas // heads,) * 2, (0,), heads))],
        "step_size": [Stored(fused_ba, Rows((betas // heads,) * 2, (1,), heads))],
    }
    if not gguf:
        return names
    # GGUF's converter lays whole projections end to end.
    with_gate = split("attn_qkv_gate.weight", (inputs, values), "query_key_value", "memory_gate")
    return combined(names, with_gate, split("ssm_beta_alpha.weight", (betas, betas), "beta", "step_size"))


def fused_into_memory(block: Block) -> Names:
    """For a family whose releases have them, so that a new checkpoint has them too."""
    return _into_memory(_weights_of(block), gguf=False)


def _common_names(block: Block, *, gguf: bool) -> Names:
    plain = weights(**{role: in_gguf if gguf else name for role, (name, in_gguf) in PLAIN_NAMES.items()})
    queries = _queries(block, gguf)
    plain = {role: places for role, places in plain.items() if role != "output_gate" or role not in queries}
    return combined(plain, queries, *(fused(_weights_of(block), gguf) for fused in (_from_latent, _into_memory)))


def _norms_outputs(block: Block) -> bool:
    return any(sublayer.output_norm for sublayer in block.sublayers)


def safetensors_names(block: Block) -> Names:
    ffn_norm = "pre_feedforward_layernorm" if _norms_outputs(block) else "post_attention_layernorm"
    # A new checkpoint takes the first name, and only the families that gate their shared expert use the singular.
    shared = sorted(("shared_expert", "shared_experts"), reverse="shared_weight" not in _weights_of(block))
    return combined(
        _common_names(block, gguf=False),
        weights(ffn_norm=ffn_norm, shared_weight="mlp.shared_expert_gate"),
        {"sinks": ["self_attn.sinks"], "decay_rate": ["linear_attn.A_log"], "step_size_bias": ["linear_attn.dt_bias"]},
        {"selection_bias": ["mlp.gate.e_score_correction_bias", "mlp.e_score_correction_bias"]},
        feed_forward("mlp.{}_proj.weight"),
        *(feed_forward(f"mlp.{module}.{{}}_proj.weight", "shared_") for module in shared),
        feed_forward("mlp.experts.{expert}.{}_proj.weight", "expert_"),
        fused_gate_up("mlp.experts.gate_up_proj", block, "expert_"),
        {"expert_down": ["mlp.experts.down_proj"]},
        # mlx-lm stacks the experts, and splits latent attention's kv_b_proj by head.
        feed_forward("mlp.switch_mlp.{}_proj.weight", "expert_"),
        feed_forward("block_sparse_moe.switch_mlp.{}_proj.weight", "expert_"),
        feed_forward("mlp.experts.{}_proj.weight", "expert_"),
        weights(key_up="self_attn.embed_q", value_up="self_attn.unembed_out"),
    )


def gguf_names(block: Block) -> Names:
    return combined(
        weights(ffn_norm="ffn_norm", sinks="attn_sinks", key_up="attn_k_b", value_up="attn_v_b"),
        _common_names(block, gguf=True),
        {} if _norms_outputs(block) else weights(ffn_norm="post_attention_norm"),
        {"decay_rate": ["ssm_a"], "step_size_bias": ["ssm_dt.bias", "ssm_dt"], "selection_bias": ["exp_probs_b.bias"]},
        {"shared_weight": [Stored("ffn_gate_inp_shexp.weight", squeezable=True)]},
        feed_forward("ffn_{}_shexp.weight", "shared_"),
        feed_forward("ffn_{}_exps.weight", "expert_"),
        fused_gate_up("ffn_gate_up_exps.weight", block, "expert_"),
        feed_forward("ffn_{}.{expert}.weight", "expert_"),  # the first Mixtral files
        feed_forward("ffn_{}.weight"),
    )
