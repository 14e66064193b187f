"""DeepSeek-V4's tensors, none of which has a usual name.

Each is spelled as in the release, then as among transformers' modules, and last as in GGUF.
"""

from jaxref.architectures.family import Frame, Names, Stored
from jaxref.layers.compressed_attention import CompressedAttention
from jaxref.spec import Block

MODULES = {
    "mixer_norm": ("attn_norm", "input_layernorm", "attn_norm"),
    "ffn_norm": ("ffn_norm", "post_attention_layernorm", "ffn_norm"),
    "query_down": ("attn.wq_a", "self_attn.q_a_proj", "attn_q_a"),
    "query_latent_norm": ("attn.q_norm", "self_attn.q_a_norm", "attn_q_a_norm"),
    "query": ("attn.wq_b", "self_attn.q_b_proj", "attn_q_b"),
    "key": ("attn.wkv", "self_attn.kv_proj", "attn_kv"),
    # `save_pretrained` writes the second.
    "key_norm": ("attn.kv_norm", "attn.norm", "self_attn.kv_norm", "attn_kv_a_norm"),
    "output_down": ("attn.wo_a", "self_attn.o_a_proj", "attn_output_a"),
    "output": ("attn.wo_b", "self_attn.o_b_proj", "attn_output_b"),
    "index_query": ("attn.indexer.wq_b", "self_attn.compressor.indexer.q_b_proj", "indexer.attn_q_b"),
    "index_head_weights": (
        "attn.indexer.weights_proj",
        "self_attn.compressor.indexer.scorer.weights_proj",
        "indexer.proj",
    ),
    "router": ("ffn.gate", "mlp.gate", "ffn_gate_inp"),
}
COMPRESSORS = {
    "compress_": ("attn.compressor.", "self_attn.compressor.", "attn_compressor_"),
    "index_key_": ("attn.indexer.compressor.", "self_attn.compressor.indexer.", "indexer_compressor_"),
}
IN_A_COMPRESSOR = {
    "proposal": ("wkv.weight", "kv_proj.weight", "kv.weight"),
    "gate": ("wgate.weight", "gate_proj.weight", "gate.weight"),
    "offsets": ("ape", "position_bias", "ape.weight"),
    "norm": ("norm.weight", "kv_norm.weight", "norm.weight"),
}
MIXES = {"mix": "fn", "mix_base": "base", "mix_scales": "scale"}
TENSORS: dict[str, list[str]] = {
    "sinks": ["attn.attn_sink", "self_attn.sinks", "attn_sinks.weight"],
    "selection_bias": ["ffn.gate.bias", "mlp.gate.e_score_correction_bias", "exp_probs_b.bias"],
    **{role: [f"{module}.weight" for module in modules] for role, modules in MODULES.items()},
    **{
        compressor + role: [start + end for start, end in zip(starts, ends, strict=True)]
        for compressor, starts in COMPRESSORS.items()
        for role, ends in IN_A_COMPRESSOR.items()
    },
    **{
        f"{sublayer}_{role}": [f"hc_{own}_{name}", f"{own}_hc.{name}", f"hc_{own}_{name}.weight"]
        for sublayer, own in (("mixer", "attn"), ("ffn", "ffn"))
        for role, name in MIXES.items()
    },
}
FRAME = Frame(
    roots=("", "model."),
    embeddings=("embed", "embed_tokens"),
    heads=("head", "lm_head"),
    names={
        "norm": ["norm.weight"],
        **{role: [f"hc_head_{name}", f"hc_head.hc_{name}"] for role, name in MIXES.items()},
    },
    gguf_names={role: [f"output_hc_{name}.weight"] for role, name in MIXES.items()},
)


def mixes(*, gguf: bool) -> Names:
    """Those of the hyper-connections, which other families have too."""
    roles = (f"{sublayer}_{role}" for sublayer in ("mixer", "ffn") for role in MIXES)
    return {role: list(TENSORS[role][-1:] if gguf else TENSORS[role][:-1]) for role in roles}


def _names(block: Block, spellings: slice) -> Names:
    """The matrices of the groups of heads are stored end to end."""
    mixer = block.mixer
    assert isinstance(mixer, CompressedAttention)
    shape = mixer.output_groups * mixer.output_rank, mixer.heads * mixer.head_dim // mixer.output_groups
    table: Names = {role: list(each[spellings]) for role, each in TENSORS.items()}
    return table | {"output_down": [Stored(name, shape=shape) for name in TENSORS["output_down"][spellings]]}


def tensor_names(block: Block) -> Names:
    table = _names(block, slice(-1))
    for role, name in (("gate", "w1"), ("up", "w3"), ("down", "w2")):
        table[f"expert_{role}"] = [f"ffn.experts.{{expert}}.{name}.weight"]
        table[f"shared_{role}"] = [f"ffn.shared_experts.{name}.weight"]
    return table


def gguf_names(block: Block) -> Names:
    return _names(block, slice(-1, None))
