"""OLMo 2: norms after the layers only, and q and k normed across heads. In GGUF, OLMo 3 is here too."""

from collections.abc import Iterable
from dataclasses import replace

from jaxref.architectures import Family, Settings, parts, read_rope
from jaxref.architectures.rope_settings import ropes_by_layer_type
from jaxref.spec import Attention, Residual, Spec


def decoder(settings: Settings, family: str, mixers: Iterable[Attention]) -> Spec:
    norm = parts.norm(settings)
    blocks = parts.blocks(settings, mixers, parts.dense, norm, join=Residual(None), output_norm=norm)
    return parts.decoder(settings, family, blocks)


def windowed(settings: Settings, base: float) -> list[Attention]:
    """OLMo 3's mixers. Only the full layers' rope is scaled."""
    full, sliding = ropes_by_layer_type(settings, parts.head_dim(settings), (base, base))
    mixer, windows = parts.attention(settings, full, qk_norm="projection"), parts.alternating_windows(settings, 4)
    return [replace(mixer, window=window, rope=sliding) if window else mixer for window in windows]


def describe(settings: Settings) -> Spec:
    rope = read_rope(settings, parts.head_dim(settings))
    if settings.gguf and settings.optional_whole("sliding_window"):
        return decoder(settings, "olmo3", windowed(settings, rope.base))
    return decoder(settings, "olmo2", [parts.attention(settings, rope, qk_norm="projection")] * len(settings.layers))


DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 2048}
FAMILY = Family("olmo2", describe, ("olmo2",), ("olmo2",), DEFAULTS)
