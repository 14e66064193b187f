"""DeepSeek-V4: a window plus compressed keys, Sinkhorn hyper-connections, and hashed routes in the first layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.deepseek_v4_names import FRAME, gguf_names, tensor_names
from jaxref.architectures.families import deepseek_v32
from jaxref.architectures.family import Constants
from jaxref.architectures.rope_settings import merged_rope, read_rope, section_of_rope, yarn_gain
from jaxref.layers.compressed_attention import CompressedAttention
from jaxref.layers.compressor import Compressor
from jaxref.layers.hashed_experts import HashedExperts
from jaxref.layers.sinkhorn import SinkhornConnections
from jaxref.layers.token_indexer import IndexQueries
from jaxref.spec import Block, Experts, Rope, Spec, YarnScaling

SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
BY_RATIO = {0: parts.SLIDING, 4: SPARSE, 128: HEAVY}
SCORINGS: dict[str, Any] = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid"}
GGUF_SQRT_SOFTPLUS = 4
MOST_STREAMS, MOST_ITERATIONS, LARGEST_GROUP = 64, 1000, 1 << 14


def _ropes(settings: Settings, size: int) -> list[Rope]:
    """That of the layers which have only a window, and that of the others. Only the second is scaled."""
    compress_base = settings.number("compress_rope_theta")
    if settings.gguf:
        rope = read_rope(settings, size)
        gain = rope.gain / yarn_gain(rope.scaling.factor) if isinstance(rope.scaling, YarnScaling) else rope.gain
        return [Rope(rope.dims, rope.base), replace(rope, base=compress_base, gain=gain)]
    base, usual = settings.number("rope_theta"), (settings.optional_whole("qk_rope_head_dim") or size / 8) / size
    if settings.section("rope_parameters").keys() >= {"main", "compress"}:
        fraction = settings.number("partial_rotary_factor", 1.0)
        sections = [section_of_rope(settings, label) for label in ("main", "compress")]
    else:
        fraction = settings.number("partial_rotary_factor", usual)
        key = "rope_scaling" if settings.section("rope_scaling") else "rope_parameters"
        given = settings.section(key)
        no_gain = {"attention_factor": 1.0} if given.get("rope_type", given.get("type")) == "yarn" else {}
        top_level = {"compress_rope_theta": compress_base, "partial_rotary_factor": fraction}
        spellings = (f"{key}.", no_gain | given), ("", top_level)
        sections = [
            merged_rope(settings),
            merged_rope(settings, *spellings, prefix=f"{key}.", base_key="compress_rope_theta"),
        ]
        sections[1].expect("truncate", True)  # transformers does not look for it there
    return [read_rope(settings, size, base=base, fraction=fraction, parameters=each) for each in sections]


def _listed(settings: Settings, key: str, options: dict[Any, str]) -> list[str] | None:
    """A list may go on past the last layer, for the draft layers."""
    if (entries := settings.raw(key)) is None:
        return None
    listed = entries if isinstance(entries, list) else []
    if len(listed) < len(settings.layers) or any(each not in list(options) for each in listed):
        raise settings.invalid(key, f"a list with one of {', '.join(map(repr, options))} for each layer")
    return [options[listed[layer]] for layer in settings.layers]


def _mixers(settings: Settings) -> list[CompressedAttention]:
    settings.expect("num_key_value_heads", 1)
    settings.expect("attention_bias", False)
    heads, size = settings.whole("num_attention_heads", most=parts.MOST_HEADS), parts.head_dim(settings)
    plain_rope, rope = (replace(each, pairing="neighbours", trailing=True) for each in _ropes(settings, size))
    if heads * size % (groups := settings.whole("o_groups")):
        raise settings.invalid("o_groups", f"a divisor of the heads' {heads * size} channels")
    rank, window, output_rank = map(settings.whole, ("q_lora_rank", "sliding_window", "o_lora_rank"))
    plain = CompressedAttention(heads, size, rank, size**-0.5, plain_rope, window, groups, output_rank)

    def compressing(kind: str, key: str, usual: int) -> CompressedAttention:
        group = settings.whole(key, settings.within("compress_rates").whole(kind, usual), most=LARGEST_GROUP)
        return replace(plain, rope=rope, compressor=Compressor(group, size, overlap=kind == SPARSE))

    by_type = {
        parts.SLIDING: plain,
        SPARSE: compressing(SPARSE, "compress_rate_csa", 4),
        HEAVY: compressing(HEAVY, "compress_rate_hca", 128),
    }
    by_ratio = _listed(settings, "compress_ratios", BY_RATIO)
    usual = [SPARSE if layer > 2 and layer % 2 else HEAVY for layer in settings.layers]
    types = _listed(settings, "layer_types", {kind: kind for kind in by_type}) or by_ratio or usual
    settings.ignore("index_n_heads", "index_head_dim", "index_topk")
    if SPARSE in types:
        indexer = IndexQueries(*deepseek_v32.index_sizes(settings, rope), rope)
        by_type[SPARSE] = replace(by_type[SPARSE], indexer=indexer)
    return [by_type[kind] for kind in types]


def _limit(settings: Settings, gguf_key: str, layer: int) -> float:
    if not settings.gguf:
        return settings.number("swiglu_limit")
    key = gguf_key if settings.given(gguf_key) else "swiglu_clamp_exp"
    blocks = len(settings.layers) + settings.draft_layers
    return settings.numbers(key, blocks)[layer] if isinstance(settings.raw(key), list) else settings.number(key)


def _experts(settings: Settings) -> list[Experts]:
    settings.expect("n_shared_experts", 1)
    settings.expect("topk_method", "noaux_tc")
    settings.expect("expert_gating_func", GGUF_SQRT_SOFTPLUS)
    if not (normalise := settings.flag("norm_topk_prob", True)) and not settings.gguf:
        settings.dispute("norm_topk_prob")
    # To transformers, these are two names for one setting.
    key = "intermediate_size" if settings.given("intermediate_size") and not settings.gguf else "moe_intermediate_size"
    settings.yields_to("moe_intermediate_size", key, settings.raw(key))
    scoring, scale = settings.choice("scoring_func", SCORINGS, "sqrtsoftplus"), settings.number("routed_scaling_factor")
    hashed, found = settings.whole("num_hash_layers", least=0), []
    types = _listed(settings, "mlp_layer_types", {"hash_moe": "hash_moe", "moe": "moe"})
    for layer in settings.layers:
        plain = parts.experts(settings, layer, key)
        expert = replace(plain.expert, limit=_limit(settings, "swiglu_clamp_exp", layer))
        shared = replace(expert, bias=settings.flag("mlp_bias"), limit=_limit(settings, "swiglu_clamp_shexp", layer))
        kind = HashedExperts if (types[layer] == "hash_moe" if types else layer < hashed) else Experts
        sizes = plain.count, plain.chosen, expert, SCORINGS[scoring], normalise or not settings.gguf, scale
        found.append(kind(*sizes, selection_bias=kind is Experts, shared=shared))
    return found


def connections(settings: Settings) -> SinkhornConnections:
    streams = settings.whole("hc_mult", most=MOST_STREAMS)
    iterations = settings.whole("hc_sinkhorn_iters", most=MOST_ITERATIONS)
    settings.expect("embedding_length_out", streams * settings.whole("hidden_size"))
    return SinkhornConnections(streams, iterations, settings.number("hc_eps", zero=True))


def describe(settings: Settings) -> Spec:
    hyper, norm = connections(settings), parts.norm(settings)
    layers = zip(_mixers(settings), _experts(settings), strict=True)
    blocks = (Block(*both, norm, join=hyper.join(norm)) for both in layers)
    return parts.decoder(settings, "deepseek_v4", blocks, hyper=hyper)


def leftovers(block: Block) -> tuple[str, ...]:
    return ("ffn.gate.bias",) if isinstance(block.feed_forward, HashedExperts) else ()


def new_constants(config: Mapping[str, Any], spec: Spec) -> Constants:
    """As in the releases, no token has an expert twice. Engines rely on that."""
    random = np.random.default_rng(0)
    return {
        (layer, "hashed_routes"): random.random((spec.vocab, experts.count)).argsort()[:, : experts.chosen]
        for layer, experts in enumerate(block.feed_forward for block in spec.blocks)
        if isinstance(experts, HashedExperts)
    }


DEFAULTS = {
    "rms_norm_eps": 1e-6, "max_position_embeddings": 1048576, "head_dim": 512, "q_lora_rank": 1024,
    "sliding_window": 128, "o_groups": 8, "o_lora_rank": 1024, "rope_theta": 1e4, "compress_rope_theta": 160000.0,
    "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "hc_mult": 4, "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6, "num_experts_per_tok": 6, "num_hash_layers": 3, "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0, "num_nextn_predict_layers": 1,
}  # fmt: skip
FAMILY = Family(
    "deepseek_v4", describe, ("deepseek_v4",), ("deepseek4",), DEFAULTS, tensor_names, gguf_names,
    frame=FRAME, leftovers=leftovers, new_constants=new_constants,
)  # fmt: skip
