"""ERNIE 4.5: Llama, with rope on neighbours."""

from dataclasses import replace

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import llama
from jaxref.spec import Attention, FeedForward, Spec


def attention(settings: Settings) -> Attention:
    return parts.attention(settings, parts.rope(settings, 5e5, "neighbours"))


def dense(settings: Settings, layer: int) -> FeedForward:
    return replace(parts.dense(settings, layer), bias=parts.has(settings, "attention_bias", "ffn_up.bias"))


def describe(settings: Settings) -> Spec:
    return llama.decoder(settings, "ernie4_5", attention(settings), dense)


COMMON_DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "tie_word_embeddings": True}
FAMILY = Family(
    "ernie4_5",
    describe,
    ("ernie4_5",),
    ("ernie4_5",),
    COMMON_DEFAULTS | {"num_key_value_heads": 2, "head_dim": 128},
    spellings={"attention_bias": "use_bias"},
    pairs_neighbours=True,
    fixed={"use_rmsnorm": True, "compression_ratio": 1, "mlp_bias": False},
    harmless=("weight_share_add_bias", "fuse_rms_norm", "ignored_index"),
)
