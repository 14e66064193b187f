"""Qwen4: Qwen3.5 with hyper-connections, and a sparse indexer in its attention."""

from dataclasses import replace

from jaxref.architectures import Family, Names, Settings, names, parts
from jaxref.architectures.families import qwen3_5
from jaxref.spec import Attention, Block, HyperConnections, Indexer, MixedStreams, Spec

RATIOS = "attention.compress_ratios"


def _indexed(settings: Settings, attention: Attention, layer: int) -> Attention:
    settings.expect("indexer_kv_heads", 1)
    if settings.gguf and not any(settings.wholes(RATIOS) or ()):
        settings.note(
            f"{settings.name(RATIOS)} has no size for the indexer's groups, so attention is dense, as in llama.cpp"
        )
        return attention
    ratio_key = RATIOS if settings.gguf else "indexer_compress_ratio"
    heads, size, budget = map(settings.whole, ("indexer_n_heads", "indexer_head_dim", "indexer_budget"))
    ratio = settings.of_layer(ratio_key, layer)
    if budget % ratio:
        raise settings.invalid("indexer_budget", f"a multiple of {settings.name(ratio_key)}, {ratio}")
    if attention.rope and attention.rope.dims > size:
        raise settings.invalid("indexer_head_dim", f"at least the {attention.rope.dims} channels that rope turns")
    return replace(attention, indexer=Indexer(heads, size, budget, ratio))


def hyper_connections(settings: Settings) -> HyperConnections:
    return HyperConnections(settings.whole("hc_count", 4, least=2), settings.whole("hc_lowrank", 320))


def blocks(settings: Settings, feed_forward: parts.OfLayer) -> list[Block]:
    settings.ignore(*(f"indexer_{key}" for key in ("n_heads", "kv_heads", "head_dim", "budget", "compress_ratio")))
    settings.ignore(RATIOS, "number_of_conv_states", "mtp_layer_types")
    settings.expect("mlp_only_layers", [])
    if settings.gguf and not settings.given("output_gate_type"):
        settings.note("GGUF does not store the gated delta's output gate; it is a sigmoid, as in llama.cpp")
    usual = "sigmoid" if settings.gguf else parts.activation(settings)
    gate = settings.choice("output_gate_type", ("sigmoid", "silu"), usual)
    delta = replace(qwen3_5.gated_delta(settings), gate_activation=gate)
    mixers = qwen3_5.mixers(settings, delta, (parts.FULL, "indexed_attention"), fraction=1.0)
    mixers = [_indexed(settings, each, at) if isinstance(each, Attention) else each for at, each in enumerate(mixers)]
    norm = parts.norm(settings, zero_centred=True)
    return parts.blocks(settings, mixers, feed_forward, norm, join=MixedStreams(hyper_connections(settings), norm))


def describe(settings: Settings) -> Spec:
    settings.expect("ple_layer_ids", [])
    return parts.decoder(settings, "qwen4", blocks(settings, parts.dense), hyper=hyper_connections(settings))


def tensor_names(block: Block) -> Names:
    table = names.weights(
        index_query_key="self_attn.indexer.index_qk_proj",
        index_query_norm="self_attn.indexer.q_layernorm",
        index_key_norm="self_attn.indexer.k_layernorm",
    )
    stored = {
        "norm": "hc_norm",
        "mix_down": "input_mix_weight_down",
        "mix_up": "input_mix_weight_up",
        "inject": "block_inject_weight",
    }
    for layer, module in (("mixer", "attn_hyper_connection"), ("ffn", "mlp_hyper_connection")):
        table |= names.weights(**{f"{layer}_{role}": f"{module}.{name}" for role, name in stored.items()})
    return table


DEFAULTS = qwen3_5.DEFAULTS | {
    "indexer_n_heads": 16,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
FAMILY = Family("qwen4", describe, ("qwen4_text", "qwen4"), defaults=DEFAULTS, names=tensor_names)
