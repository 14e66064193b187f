"""The text half of Qwen3-VL: Qwen3, with no windows."""

from jaxref.architectures import Family, Settings, parts, read_rope
from jaxref.spec import Spec


def decoder(settings: Settings, family: str, feed_forward: parts.OfLayer) -> Spec:
    mixer = parts.attention(settings, read_rope(settings, parts.head_dim(settings), base=500000.0), qk_norm="head")
    settings.expect("use_sliding_window", False)
    mixers = [mixer for _ in settings.layer_types([parts.FULL], lambda layer: parts.FULL)]
    return parts.decoder(settings, family, parts.blocks(settings, mixers, feed_forward, parts.norm(settings)))


def describe(settings: Settings) -> Spec:
    return decoder(settings, "qwen3_vl", parts.dense)


COMMON_DEFAULTS = {"rms_norm_eps": 1e-6, "max_position_embeddings": 128000}
DEFAULTS = COMMON_DEFAULTS | {"head_dim": 128, "num_key_value_heads": 32}
FAMILY = Family("qwen3_vl", describe, ("qwen3_vl_text", "qwen3_vl"), ("qwen3vl",), DEFAULTS, text_type="qwen3")
