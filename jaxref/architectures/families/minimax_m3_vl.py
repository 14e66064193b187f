"""MiniMax-M3: an indexer that picks blocks of keys for each key head, and gpt-oss's SwiGLU."""

from dataclasses import replace

from jaxref.architectures import Family, Names, Settings, names, parts
from jaxref.architectures.families import mixtral
from jaxref.layers.block_indexer import BlockIndexer
from jaxref.spec import Attention, Block, ClampedSwiglu, Experts, FeedForward, Spec


def _indexer(settings: Settings, mixer: Attention) -> BlockIndexer:
    """A release has a section for these, which prevails."""
    section = settings.within(SPARSE)
    for key, value in (("use_sparse_attention", True), ("sparse_score_type", "max"), ("sparse_init_block", 0)):
        section.expect(key, value)

    def size(key: str, in_section: str, least: int = 1) -> int:
        settings.ignore(key)
        own, key = (section, in_section) if section.given(in_section) else (settings, key)
        return own.whole(key, least=least, most=parts.WIDEST_HEAD)

    section.expect("sparse_num_index_heads", mixer.key_heads)
    if not section.given("sparse_num_index_heads"):
        settings.expect("index_n_heads", mixer.key_heads)
    settings.ignore("index_n_heads")
    dim = size("index_head_dim", "sparse_index_dim", mixer.rope.dims if mixer.rope else 1)
    block, blocks = size("index_block_size", "sparse_block_size"), size("index_topk_blocks", "sparse_topk_blocks")
    if (local := size("index_local_blocks", "sparse_local_block", 0)) > blocks:
        raise settings.invalid("index_local_blocks", f"at most the {blocks} blocks that are picked")
    return BlockIndexer(mixer.key_heads, dim, blocks * block, block, local)


def _is_indexed(settings: Settings) -> list[bool]:
    if settings.gguf:
        leading = settings.whole("first_k_dense_replace", 0, least=0)
        return settings.layer_flags("attention.indexer.types") or [layer >= leading for layer in settings.layers]
    flags = (section := settings.within(SPARSE)).wholes("sparse_attention_freq") or []
    section.expect("sparse_disable_index_value", flags)  # the indexer only chooses, and has no values
    if flags and len(flags) < len(settings.layers):
        raise section.invalid("sparse_attention_freq", "a list with an entry for each layer")
    types = settings.layer_types((*INDEXED, parts.FULL), lambda at: INDEXED[0] if flags and flags[at] else parts.FULL)
    return [kind != parts.FULL for kind in types]


def _mixers(settings: Settings) -> list[Attention]:
    mixer = parts.attention(settings, rope := parts.rope(settings, 5e6, fraction=1.0), qk_norm="head")
    settings.yields_to("rotary_dim", "partial_rotary_factor's share of a head", rope.dims)
    if not any(indexed := _is_indexed(settings)):
        settings.ignore(
            *(f"index_{key}" for key in ("n_heads", "head_dim", "block_size", "topk_blocks", "local_blocks"))
        )
        (section := settings.within(SPARSE)).ignore(*section.keys())
        return [mixer] * len(indexed)
    indexer = _indexer(settings, mixer)
    return [replace(mixer, indexer=indexer if flag else None) for flag in indexed]


def _dense(settings: Settings, layer: int) -> FeedForward:
    return FeedForward(
        settings.of_layer("intermediate_size" if settings.gguf else "dense_intermediate_size", layer), _swiglu(settings)
    )


def _swiglu(settings: Settings) -> ClampedSwiglu:
    return ClampedSwiglu(settings.number("swiglu_alpha", 1.702), settings.number("swiglu_limit", 7.0))


def _experts(settings: Settings, layer: int) -> Experts:
    settings.expect("hidden_act", "swigluoai", "silu")  # transformers writes the second, and computes the first
    routed = parts.sigmoid_experts(settings.replacing(hidden_act=None), layer, "intermediate_size")
    routed = replace(routed, expert=FeedForward(routed.expert.hidden, _swiglu(settings)))
    return parts.with_shared(settings, layer, routed, settings.optional_whole("shared_intermediate_size"))


def describe(settings: Settings) -> Spec:
    if not settings.gguf:
        settings.repeat_of("intermediate_size", "moe_intermediate_size")
    routed = settings.layer_flags("moe_layer_freq")
    feed_forward = parts.dense_or_routed(
        settings, _experts, None if settings.gguf else lambda at: bool(routed and not routed[at]), _dense
    )
    blocks = parts.blocks(settings, _mixers(settings), feed_forward, parts.norm(settings, zero_centred=True))
    return parts.decoder(settings, "minimax_m3_vl", blocks)


def _index_names(start: str) -> Names:
    return names.weights(
        index_query=f"{start}q_proj",
        index_key=f"{start}k_proj",
        index_query_norm=f"{start}q_norm",
        index_key_norm=f"{start}k_norm",
    )


def tensor_names(block: Block) -> Names:
    return names.combined(
        mixtral.tensor_names(block),
        *map(_index_names, ("self_attn.index_", "self_attn.indexer.")),
        names.feed_forward("block_sparse_moe.shared_experts.{}_proj.weight", "shared_"),
        names.feed_forward("mlp.{}_proj.weight"),
        names.fused_gate_up("mlp.gate_up_proj.weight", block),
        names.fused_gate_up("mlp.shared_experts.gate_up_proj.weight", block, "shared_"),
    )


SPARSE, INDEXED = "sparse_attention_config", ("indexed_attention", "minimax_m3_sparse")
DEFAULTS = {
    "rms_norm_eps": 1e-6, "max_position_embeddings": 524288, "num_key_value_heads": 4, "head_dim": 128,
    "num_experts_per_tok": 4, "routed_scaling_factor": 2.0, "shared_intermediate_size": 3072, "index_n_heads": 4,
    "index_head_dim": 128, "index_block_size": 128, "index_topk_blocks": 16, "index_local_blocks": 1,
}  # fmt: skip
FIXED = {"attention_output_gate": False, "attention_bias": False, "qk_norm_type": "per_head"}
FAMILY = Family(
    "minimax_m3_vl",
    describe,
    ("minimax_m3_vl_text", "minimax_m3_vl", "minimax_m3"),
    ("minimax-m3",),
    DEFAULTS,
    tensor_names,
    lambda block: _index_names("indexer."),
    text_model_may_tie_head=True,
    fixed=FIXED | dict.fromkeys(("use_gemma_norm", "use_qk_norm", "use_routing_bias"), True),
    harmless=("num_mtp_modules", "dense_intermediate_size"),
    text_type="minimax_m3_vl_text",
    text_class="MiniMaxM3SparseForCausalLM",
)
