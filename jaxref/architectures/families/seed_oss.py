"""Seed-OSS: Llama, in which the output projection has a switch of its own for its bias."""

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import llama
from jaxref.spec import Spec


def describe(settings: Settings) -> Spec:
    output_bias = parts.has(settings, "attention_out_bias", "attn_output.bias")
    return llama.decoder(settings, "seed_oss", parts.attention(settings, output_bias=output_bias))


DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 524288,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "attention_bias": True,
}
FAMILY = Family("seed_oss", describe, ("seed_oss",), ("seed_oss",), DEFAULTS)
