"""GLM-5's successor: Kimi's delta rule with a bounded decay, an indexer over pooled keys, and Sinkhorn streams."""

from dataclasses import replace

from jaxref.architectures import Family, Frame, Names, Settings, deepseek_v4_names, names, parts
from jaxref.architectures.families import deepseek_v4, deepseek_v32, glm_moe_dsa, hy_v4, kimi_linear, qwen3_5
from jaxref.layers.declaration import Layer
from jaxref.layers.mean_of_streams import MeanOfStreams
from jaxref.layers.pooled_indexer import PooledIndexer
from jaxref.spec import Block, ChannelDelta, Experts, FeedForward, LatentAttention, LayerNorm, Spec


def _floor(settings: Settings) -> float | None:
    if settings.gguf:
        own, key, unstated = settings, "kda.gate_lower_bound", None
    else:
        section = settings.within("linear_attn_config")
        section.ignore("kda_layers", "full_attn_layers")  # transformers reads layer_types
        settings.ignore("linear_lower_bound")
        listed = "gate_lower_bound" in settings.section("linear_attn_config")
        own, key = (section, "gate_lower_bound") if listed else (settings, "linear_lower_bound")
        unstated = -5.0 if settings.given("linear_attn_config") and section.flag("safe_gate", True) else None
    if (floor := own.raw(key)) is not None and not (type(floor) in (int, float) and -1e30 < floor < 0):
        raise own.invalid(key, "a negative number")
    return unstated if floor is None else float(floor)


def _attention(settings: Settings) -> LatentAttention:
    settings.whole("q_lora_rank")  # the indexer reads the queries' latent
    settings.expect("qk_rope_head_dim", 0)
    settings.expect("index_kpool_always_select_tail", True)  # or else the first tokens would see no key
    heads, dim, budget = deepseek_v32.index_sizes(settings, None)
    if budget % (size := settings.whole("index_kpool", most=deepseek_v4.LARGEST_GROUP)):
        raise settings.invalid("index_topk", f"a multiple of the {size} keys in a group")
    indexer = PooledIndexer(heads, dim, budget, None, LayerNorm(1e-6), size)
    return replace(kimi_linear.latent_attention(settings), norm=parts.norm(settings), indexer=indexer)


def _mixers(settings: Settings) -> list[Layer]:
    if settings.gguf:
        recurrent = settings.layer_flags("attention.recurrent_layers") or [False for _ in settings.layers]
        owns = settings.layer_flags("attention.indexer.types") or [True for _ in settings.layers]
    else:
        types = settings.layer_types(
            (qwen3_5.LINEAR, parts.FULL, *deepseek_v32.INDEXED), lambda at: qwen3_5.LINEAR if at % 4 < 3 else parts.FULL
        )
        recurrent, owns = [kind == qwen3_5.LINEAR for kind in types], glm_moe_dsa.has_indexer(settings)
    owns = [own for own, flag in zip(owns, recurrent, strict=True) if not flag]
    attending = iter(glm_moe_dsa.sharing_choices(settings, _attention(settings), owns))
    delta = replace(kimi_linear.channel_delta(settings), floor=_floor(settings))
    return [delta if flag else next(attending) for flag in recurrent]


def _limit(settings: Settings, gguf_key: str, layer: int) -> float | None:
    key = (gguf_key if settings.given(gguf_key) else "swiglu_limits") if settings.gguf else "swiglu_limit"
    return limits[layer] or None if (limits := settings.layer_numbers(key)) else None


def _dense(settings: Settings, layer: int) -> FeedForward:
    return replace(parts.dense(settings, layer), limit=_limit(settings, "swiglu_limits_shared", layer))


def _experts(settings: Settings, layer: int) -> Experts:
    routed = kimi_linear.experts(settings, layer)
    shared = routed.shared and replace(routed.shared, limit=_limit(settings, "swiglu_limits_shared", layer))
    return replace(routed, expert=replace(routed.expert, limit=_limit(settings, "swiglu_limits", layer)), shared=shared)


def describe(settings: Settings) -> Spec:
    hyper, norm = deepseek_v4.connections(settings), parts.norm(settings)
    feed_forward = parts.dense_or_routed(settings, _experts, None if settings.gguf else lambda layer: layer < 3, _dense)
    blocks = parts.blocks(settings, _mixers(settings), feed_forward, norm, join=hyper.join(norm))
    return parts.decoder(settings, "glm5_next", blocks, hyper=MeanOfStreams(hyper.streams))


def tensor_names(block: Block) -> Names:
    pooling = "self_attn.indexer.index_kpool_compress"
    own = deepseek_v32.tensor_names(block)
    own |= {"index_gate": [f"{pooling}_gate"], "index_offsets": [f"{pooling}_ape"]}
    if isinstance(delta := block.mixer, ChannelDelta):
        own = kimi_linear.delta_names(delta) | {"decay_rate": ["self_attn.A_log", "self_attn.forget_gate.A_log"]}
    return own | deepseek_v4_names.mixes(gguf=False)


def gguf_names(block: Block) -> Names:
    pooling = names.weights(index_gate="indexer_compressor_gate", index_offsets="indexer_compressor_ape")
    return names.combined({"decay_rate": ["ssm_a"]}, pooling, hy_v4.gguf_names(block), kimi_linear.gguf_names(block))


DEFAULTS = glm_moe_dsa.DEFAULTS | {
    "max_position_embeddings": 1048576, "q_lora_rank": 1536, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0,
    "index_kpool": 16, "linear_head_dim": 128, "linear_num_heads": 64, "linear_conv_kernel_dim": 4,
    "linear_lower_bound": -5.0, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "swiglu_limit": 10.0,
    "first_k_dense_replace": None,
}  # fmt: skip
FAMILY = Family(
    "glm5_next",
    describe,
    ("glm5_next_text", "glm5_next"),
    ("glm5-next",),
    DEFAULTS,
    tensor_names,
    gguf_names,
    frame=Frame(names=names.weights(norm="norm")),
    leftovers=glm_moe_dsa.leftovers,
    text_class="Glm5NextForConditionalGeneration",
    fixed={"hidden_act": "silu", "mlp_bias": False, "mhc": True, "index_kpool_compress": True},
    harmless=("index_share_for_mtp_iteration", "moe_router_dtype", "indexer_rope_interleave"),
)
