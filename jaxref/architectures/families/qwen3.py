"""Qwen3: a norm on each head of q and k."""

from dataclasses import replace

from jaxref.architectures import parts
from jaxref.architectures.families import qwen2
from jaxref.architectures.family import Family
from jaxref.architectures.settings import Settings
from jaxref.spec import Block, Spec


def describe(settings: Settings) -> Spec:
    mixer, norm = parts.attention(settings, qk_norm="head"), parts.norm(settings)
    blocks = (
        Block(replace(mixer, window=window), parts.dense(settings, layer), norm)
        for layer, window in enumerate(qwen2.windows(settings))
    )
    return parts.decoder(settings, "qwen3", blocks)


FAMILY = Family("qwen3", describe, ("qwen3",), ("qwen3",), qwen2.DEFAULTS | {"head_dim": 128})
