"""Hy4: GLM-5 with sinks and a gate in its attention, and streams that are read and written but never mixed."""

from dataclasses import replace

from jaxref.architectures import Family, Frame, Names, Settings, deepseek_v4_names, names, parts
from jaxref.architectures.families import deepseek_v3, deepseek_v4, deepseek_v32, glm_moe_dsa, mistral4
from jaxref.layers.sinkhorn import SinkhornConnections
from jaxref.layers.token_indexer import TokenIndexer
from jaxref.spec import Block, Experts, HeadGate, LatentAttention, LayerNorm, Spec


def _mixers(settings: Settings) -> list[LatentAttention]:
    settings.whole("q_lora_rank")  # the indexer reads the queries' latent
    settings.ignore("num_key_value_heads")  # transformers sets it to the number of heads
    mixer = deepseek_v3.latent_attention(settings.replacing(num_key_value_heads=None))
    mixer = replace(mixer, sinks=True, gate=HeadGate("channel"))
    if settings.gguf and not settings.optional_whole("index_topk"):
        return [mixer] * len(settings.layers)
    settings.layer_types((*deepseek_v32.INDEXED, "sparse_attention"), lambda layer: deepseek_v32.INDEXED[0])
    assert mixer.rope
    rope, norm = replace(mixer.rope, trailing=True), LayerNorm(parts.norm(settings).epsilon)
    types = settings.layer_types(
        ("full", "shared"), lambda at: "shared" if at and at % 4 != 1 else "full", "indexer_types"
    )
    owns = settings.layer_flags("attention.indexer.types") or [kind == "full" for kind in types]
    indexer = TokenIndexer(*deepseek_v32.index_sizes(settings, rope), rope, norm)
    return glm_moe_dsa.sharing_choices(settings, replace(mixer, indexer=indexer), owns)


def _experts(settings: Settings, layer: int) -> Experts:
    """Only the routed ones have a limit."""
    routed = deepseek_v3.biased_experts(settings, layer, parts.GGUF_SIGMOID)
    limits = settings.layer_numbers("swiglu_limits" if settings.gguf else "swiglu_limit")
    return replace(routed, expert=replace(routed.expert, limit=limits[layer] or None if limits else None))


def describe(settings: Settings) -> Spec:
    epsilon, norm = settings.number("hc_eps", zero=True), parts.norm(settings)
    streams = settings.whole("hc_mult", most=deepseek_v4.MOST_STREAMS)
    hyper = SinkhornConnections(streams, 0, epsilon, most_write=settings.number("hc_magnitude"), least_write=epsilon)
    feed_forward = parts.dense_or_routed(settings, _experts, None if settings.gguf else lambda layer: layer == 0)
    blocks = parts.blocks(settings, _mixers(settings), feed_forward, norm, join=hyper.join(norm))
    return parts.decoder(settings, "hy_v4", blocks, hyper=hyper)


def tensor_names(block: Block) -> Names:
    own = names.weights(output_gate="self_attn.linear_gate")
    own["sinks"] = ["self_attn.learnable_sink_param"]
    for sublayer, released, in_memory in (("mixer", "attn", "attn"), ("ffn", "mlp", "ffn")):
        for role, name in deepseek_v4_names.MIXES.items():
            garbled = f"hc_pre.hc_{released}_layer.hc_{name}"  # by save_pretrained, as the head's last name is
            own[f"{sublayer}_{role}"] = [f"hc_{released}_layer.hc_pre.hc_{name}", f"{in_memory}_hc.{name}", garbled]
    for role, module in (("gate", "mlp"), ("shared_gate", "mlp.shared_experts")):
        own[role] = [f"{module}.gate_proj.weight", f"{module}.linear_gate.weight"]  # the second is garbled too
    return own | deepseek_v32.tensor_names(block) | mistral4.tensor_names(block)


def gguf_names(block: Block) -> Names:
    return deepseek_v32.gguf_names(block) | deepseek_v4_names.mixes(gguf=True)


FRAME = Frame(
    names=names.weights(norm="norm")
    | {
        role: [f"hc_head.hc_head_{name}", f"hc_head.hc_{name}", f"hc_pre.hc_head.hc_head_{name}"]
        for role, name in deepseek_v4_names.MIXES.items()
    },
    gguf_names=deepseek_v4_names.FRAME.gguf_names,
)
DEFAULTS = glm_moe_dsa.DEFAULTS | {
    "max_position_embeddings": 262144,
    "q_lora_rank": 1536,
    "index_n_heads": 16,
    "routed_scaling_factor": 2.827,
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "hc_magnitude": 2.0,
    "hc_eps": 1e-6,
    "first_k_dense_replace": None,
    "num_nextn_predict_layers": 0,
}
FAMILY = Family(
    "hy_v4",
    describe,
    ("hy_v4",),
    ("hy_v4",),
    DEFAULTS,
    tensor_names,
    gguf_names,
    frame=FRAME,
    leftovers=glm_moe_dsa.leftovers,
    fixed={"hidden_act": "silu", "mlp_bias": False, "gating_type": "elementwise"}
    | dict.fromkeys(("gated_mla", "learnable_sink", "use_mla", "use_dsa", "enable_ihc"), True),
    harmless=("learnable_sink_init", "enable_lm_head_fp32", "mtp_loss_factor"),
)
