"""DeepSeek-V3.2: DeepSeek-V3, with an indexer that picks the tokens which each query sees."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from jaxref.architectures import Family, Names, Settings, names, parts
from jaxref.architectures.families import deepseek_v3
from jaxref.architectures.rope_settings import Pairing
from jaxref.layers.token_indexer import TokenIndexer
from jaxref.spec import Block, LatentAttention, LayerNorm, Rope, Spec

INDEXED = ("indexed_attention", "deepseek_sparse_attention")


def index_sizes(settings: Settings, rope: Rope | None) -> tuple[int, int, int]:
    """An indexer's heads, their size, and how many keys it picks."""
    heads = settings.whole("index_n_heads", most=parts.MOST_HEADS)
    return (
        heads,
        settings.whole("index_head_dim", least=rope.dims if rope else 1, most=parts.WIDEST_HEAD),
        settings.whole("index_topk"),
    )


def indexed_attention(settings: Settings, index_pairing: Pairing) -> LatentAttention:
    settings.expect("rope_interleave", True)
    settings.layer_types(INDEXED, lambda layer: INDEXED[0])
    settings.whole("q_lora_rank")  # the indexer reads the queries' latent
    mixer = deepseek_v3.latent_attention(settings)
    assert mixer.rope
    rope = replace(mixer.rope, pairing=index_pairing)
    return replace(mixer, indexer=TokenIndexer(*index_sizes(settings, rope), rope, LayerNorm(1e-6)))


def decoder(settings: Settings, family: str, mixers: Sequence[LatentAttention]) -> Spec:
    settings.expect("moe_layer_freq", 1)
    settings.expect("mlp_bias", False)
    feed_forward = parts.dense_or_routed(settings, partial(deepseek_v3.biased_experts, gguf_scoring=parts.GGUF_SIGMOID))
    return parts.decoder(settings, family, parts.blocks(settings, mixers, feed_forward, parts.norm(settings)))


def describe(settings: Settings) -> Spec:
    return decoder(settings, "deepseek_v32", [indexed_attention(settings, "halves")] * len(settings.layers))


def tensor_names(block: Block) -> Names:
    modules = {"query": "wq_b", "key": "wk", "key_norm": "k_norm", "head_weights": "weights_proj"}
    return names.weights(**{f"index_{role}": f"self_attn.indexer.{module}" for role, module in modules.items()})


def gguf_names(block: Block) -> Names:
    modules = {"query": "attn_q_b", "key": "attn_k", "key_norm": "k_norm", "head_weights": "proj"}
    return names.weights(**{f"index_{role}": f"indexer.{module}" for role, module in modules.items()})


DEFAULTS = deepseek_v3.DEFAULTS | {
    "max_position_embeddings": 163840,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
DRAFTS = deepseek_v3.draft_layers(lambda settings: indexed_attention(settings, "halves"))
FAMILY = Family(
    "deepseek_v32", describe, ("deepseek_v32",), ("deepseek32",), DEFAULTS, tensor_names, gguf_names, drafts=DRAFTS
)
