"""Qwen4-Exp: Qwen4 with Qwen3.5's experts, and n-gram embeddings."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxref.architectures import Family, Frame, Names, Settings, Stored, names, parts
from jaxref.architectures.families import qwen2_moe, qwen3_5, qwen4
from jaxref.architectures.family import Constants, Rows
from jaxref.errors import CheckpointError
from jaxref.spec import Block, MixedStreams, NgramEmbedding, Place, Residual, Spec, Sublayer

GGUF_TABLE = "per_layer_token_embd.weight"
NGRAM_NAMES = {"ngram_key_norm": "norm_key", "ngram_query_norm": "norm_query", "ngram_convolution_norm": "norm_conv"}


def _ngram(settings: Settings) -> NgramEmbedding:
    end_key = "ple.eos_token_id" if settings.gguf else "eos_token_id"
    end = settings.raw(end_key)
    end = end[0] if isinstance(end, list) and end else end
    if type(end) is not int or not 0 <= end < parts.vocabulary(settings):
        raise settings.invalid(end_key, "a token id, since n-grams stop at it")
    ngram = NgramEmbedding(
        size=settings.whole("ngram_size", 3, least=2, most=64),
        heads_per_size=settings.whole("heads_per_ngram", 8),
        dim=settings.whole("ple_embed_dim", settings.whole("hidden_size")),
        taps=settings.whole("ple_conv_kernel_size", 4, most=qwen3_5.MOST_TAPS),
        boundary_token=end,
        rows_multiple=settings.whole("make_ngram_vocab_size_divisible_by", 128),
    )
    if settings.gguf:
        return _with_hashes(settings, ngram)
    if ngram.dim % ngram.heads:
        raise settings.invalid("ple_embed_dim", f"a multiple of the {ngram.heads} n-gram heads")
    return ngram


def _with_hashes(settings: Settings, ngram: NgramEmbedding) -> NgramEmbedding:
    """GGUF has as metadata what safetensors have as tensors."""

    def listed(key: str, count: int, least: int) -> tuple[int, ...]:
        values = settings.wholes(key) or []
        if len(values) != count or not all(least <= value < 1 << 63 for value in values):
            raise settings.invalid(key, f"a list of {count} whole numbers from {least} up")
        return tuple(values)

    moduli, offsets = listed("ple.head_vocab_sizes", ngram.heads, 1), listed("ple.head_offsets", ngram.heads, 0)
    needed, table = max(map(sum, zip(offsets, moduli, strict=True))), settings.tensors.get(GGUF_TABLE)
    if table is None or len(table.shape) != 2 or table.shape[0] < needed:
        raise CheckpointError(f"{settings.origin}: {GGUF_TABLE!r} should be a table of at least {needed} rows")
    dim, multipliers = (
        settings.whole("embedding_length_per_layer_input"),
        listed("ple.layer_multipliers", ngram.size, 0),
    )
    ngram = replace(ngram, dim=dim * ngram.heads, rows=table.shape[0])
    return replace(ngram, multipliers=multipliers, moduli=moduli, offsets=offsets)


def _after_ngrams(settings: Settings, block: Block) -> Block:
    ngram, whole = replace(_ngram(settings), streams=block.streams), Residual(None)
    first = Sublayer.of("ngram", ngram, block.norm, join=whole, after="with_ngrams", widths=block.streams)
    return Block(sublayers=(first, *block.sublayers))


def decoder(settings: Settings, family: str) -> Spec:
    # The checkpoint stores the multipliers and primes that the seed and the base lead to.
    settings.ignore("seed", "ngram_vocab_size_base", "split_ngram_parts", "make_ngram_vocab_size_divisible_by")
    settings.ignore("ngram_size", "heads_per_ngram", "ple_embed_dim", "ple_conv_kernel_size", "ple.image_token_id")
    settings.expect("decoder_sparse_step", 1)
    key, first = ("ple.layers", 0) if settings.gguf else ("ple_layer_ids", 1)
    with_ngrams = [number - first for number in settings.wholes(key) or []]
    if any(layer not in settings.layers for layer in with_ngrams):
        raise settings.invalid(key, f"layer numbers from {first} to {settings.layers[-1] + first}")
    if settings.gguf and len(with_ngrams) > 1:
        raise settings.unsupported(key, "GGUF holds the n-gram table of one layer only")
    blocks = qwen4.blocks(settings, qwen2_moe.feed_forward)
    blocks = [_after_ngrams(settings, block) if at in with_ngrams else block for at, block in enumerate(blocks)]
    return parts.decoder(settings, family, blocks, hyper=qwen4.hyper_connections(settings))


def describe(settings: Settings) -> Spec:
    return decoder(settings, "qwen4_exp")


def new_constants(config: Mapping[str, Any], spec: Spec) -> Constants:
    """transformers sizes the tables by the config: each head of each layer takes the next prime from the base on."""
    settings = Settings(config.get("text_config") or config, "the config", defaults=DEFAULTS)
    numbers = itertools.count(settings.whole("ngram_vocab_size_base", least=2))
    primes = (each for each in numbers if all(each % divisor for divisor in range(2, math.isqrt(each) + 1)))
    constants: dict[tuple[Place, str], np.ndarray] = {}
    for layer, block in enumerate(spec.blocks):
        if isinstance(ngram := block.sublayers[0].layer, NgramEmbedding):
            moduli = np.fromiter(primes, np.int64, ngram.heads)
            constants |= {(layer, "ngram_moduli"): moduli, (layer, "ngram_offsets"): moduli.cumsum() - moduli}
    return constants


def tensor_names(block: Block) -> Names:
    table = names.weights(ngram_key="ple.key_proj", ngram_value="ple.value_proj")
    table |= names.weights(**{role: f"ple.{name}" for role, name in NGRAM_NAMES.items()})
    table["ngram_convolution"] = [Stored("ple.conv1d.weight", depthwise=True)]
    table["ngram_table"] = [f"ple.ple_embedding.ngram_embedding.{name}" for name in ("weight", "shard_{shard}.weight")]
    return table | qwen4.tensor_names(block)


def gguf_names(block: Block) -> Names:
    join = block.sublayers[-1].join
    assert isinstance(join, MixedStreams)
    table = names.weights(
        index_query_norm="indexer.q_norm",
        index_key_norm="indexer.k_norm",
        ngram_key="ple_key",
        ngram_value="ple_value",
        ngram_convolution="ple_conv1d",
        **{role: f"ple_{name}" for role, name in NGRAM_NAMES.items()},
    )
    table["ngram_table"] = [Stored(GGUF_TABLE, outside=True)]
    table["index_query_key"] = [Stored("indexer.{shard}_proj.weight", shards=("q", "k"))]
    for layer, module in (("mixer", "hc_attn"), ("ffn", "hc_ffn")):
        table |= names.weights(**{f"{layer}_norm": f"{module}_norm", f"{layer}_mix_up": f"{module}_up"})
        for part, (role, name) in enumerate((("mix_down", "down"), ("inject", "inject"))):
            fused = Stored(f"{module}_down_inject.weight", Rows((join.hyper.rank, join.hyper.streams), (part,)))
            table[f"{layer}_{role}"] = [f"{module}_{name}.weight", fused]
    return table


FRAME = Frame(
    gguf_names=names.weights(norm="output_hc_norm", mix_down="output_hc_down", mix_up="output_hc_up"),
    buffers=tuple(f".indexer.{part}_{kind}.weight" for part in "qk" for kind in ("proj", "norm")),  # if it is dense
)
MODEL_TYPES, DEFAULTS = (
    ("qwen4_exp_text", "qwen4_exp"),
    qwen3_5.DEFAULTS | {"num_experts_per_tok": 10, "ngram_vocab_size_base": 20_000_000},
)
FAMILY = Family(
    "qwen4_exp",
    describe,
    MODEL_TYPES,
    ("qwen4exp",),
    DEFAULTS,
    tensor_names,
    gguf_names,
    frame=FRAME,
    new_constants=new_constants,
)
