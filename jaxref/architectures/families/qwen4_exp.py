"""Qwen4-Exp: Qwen3.5's mixture with hyper-connections, n-gram embeddings and a sparse indexer."""

from dataclasses import replace

from jaxref.architectures import Family, Names, Settings, Stored, names, parts
from jaxref.architectures.families import qwen2_moe, qwen3_5
from jaxref.spec import Attention, Block, HyperConnections, Indexer, NgramEmbedding, Spec


def _indexed(settings: Settings, attention: Attention) -> Attention:
    settings.expect("indexer_kv_heads", 1)
    keys = ("indexer_n_heads", "indexer_head_dim", "indexer_budget", "indexer_compress_ratio")
    indexer = Indexer(*map(settings.whole, keys))
    if indexer.budget % indexer.group_size:
        raise settings.invalid("indexer_budget", f"a multiple of indexer_compress_ratio, {indexer.group_size}")
    if attention.rope and attention.rope.dims > indexer.head_dim:
        raise settings.invalid("indexer_head_dim", f"at least the {attention.rope.dims} channels that rope turns")
    return replace(attention, indexer=indexer)


def _ngram(settings: Settings) -> NgramEmbedding:
    end = settings.raw("eos_token_id")
    end = end[0] if isinstance(end, list) and end else end
    if type(end) is not int or not 0 <= end < settings.whole("vocab_size"):
        raise settings.invalid("eos_token_id", "a token id, since n-grams stop at it")
    ngram = NgramEmbedding(
        size=settings.whole("ngram_size", 3, least=2, most=64),
        heads_per_size=settings.whole("heads_per_ngram", 8),
        dim=settings.whole("ple_embed_dim", settings.whole("hidden_size")),
        taps=settings.whole("ple_conv_kernel_size", 4, most=qwen3_5.MOST_TAPS),
        boundary_token=end,
        rows_multiple=settings.whole("make_ngram_vocab_size_divisible_by", 128),
    )
    if ngram.dim % ngram.heads:
        raise settings.invalid("ple_embed_dim", f"a multiple of the {ngram.heads} n-gram heads")
    return ngram


def describe(settings: Settings) -> Spec:
    # The checkpoint stores the multipliers and primes that the seed and the base lead to.
    settings.ignore("seed", "ngram_vocab_size_base", "split_ngram_parts", "number_of_conv_states")
    settings.ignore("ngram_size", "heads_per_ngram", "ple_embed_dim", "ple_conv_kernel_size")
    settings.ignore("make_ngram_vocab_size_divisible_by")
    settings.ignore(*(f"indexer_{key}" for key in ("n_heads", "kv_heads", "head_dim", "budget", "compress_ratio")))
    settings.expect("mlp_only_layers", [])
    settings.expect("decoder_sparse_step", 1)
    gate = settings.choice("output_gate_type", ("sigmoid", "silu"), parts.activation(settings))
    delta = replace(qwen3_5.gated_delta(settings), gate_activation=gate)
    hyper = HyperConnections(settings.whole("hc_count", 4, least=2), settings.whole("hc_lowrank", 320))
    with_ngrams = [number - 1 for number in settings.wholes("ple_layer_ids") or []]
    if any(layer not in settings.layers for layer in with_ngrams):
        raise settings.invalid("ple_layer_ids", f"layer numbers from 1 to {len(settings.layers)}")
    mixers = qwen3_5.mixers(settings, delta, (parts.FULL, "indexed_attention"), fraction=1.0)
    mixers = [_indexed(settings, mixer) if isinstance(mixer, Attention) else mixer for mixer in mixers]
    blocks = parts.blocks(settings, mixers, qwen2_moe.feed_forward, parts.norm(settings, zero_centred=True))
    for layer, block in enumerate(blocks):
        blocks[layer] = replace(block, hyper=hyper, ngram=_ngram(settings) if layer in with_ngrams else None)
    return parts.decoder(settings, "qwen4_exp", blocks, hyper=hyper)


def tensor_names(block: Block) -> Names:
    table = names.weights(
        index_query_key="self_attn.indexer.index_qk_proj",
        index_query_norm="self_attn.indexer.q_layernorm",
        index_key_norm="self_attn.indexer.k_layernorm",
        ngram_key="ple.key_proj",
        ngram_value="ple.value_proj",
        ngram_key_norm="ple.norm_key",
        ngram_query_norm="ple.norm_query",
        ngram_convolution_norm="ple.norm_conv",
    )
    table["ngram_convolution"] = [Stored("ple.conv1d.weight", depthwise=True)]
    table["ngram_table"] = [f"ple.ple_embedding.ngram_embedding.{name}" for name in ("weight", "shard_{shard}.weight")]
    stored = {
        "norm": "hc_norm",
        "mix_down": "input_mix_weight_down",
        "mix_up": "input_mix_weight_up",
        "inject": "block_inject_weight",
    }
    for layer, module in (("mixer", "attn_hyper_connection"), ("ffn", "mlp_hyper_connection")):
        table |= names.weights(**{f"{layer}_{role}": f"{module}.{name}" for role, name in stored.items()})
    return table


DEFAULTS = qwen3_5.DEFAULTS | {"num_experts_per_tok": 10}
FAMILY = Family("qwen4_exp", describe, ("qwen4_exp_text", "qwen4_exp"), defaults=DEFAULTS, names=tensor_names)
