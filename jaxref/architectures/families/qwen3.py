"""Qwen3: a norm on each head of q and k."""

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import qwen2
from jaxref.spec import Spec


def describe(settings: Settings) -> Spec:
    mixers = qwen2.windowed(settings, parts.attention(settings, qk_norm="head"))
    return parts.decoder(settings, "qwen3", parts.blocks(settings, mixers, parts.dense, parts.norm(settings)))


DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}
FAMILY = Family("qwen3", describe, ("qwen3",), ("qwen3",), DEFAULTS, wrappers=("llava",), text_model_may_tie_head=True)
