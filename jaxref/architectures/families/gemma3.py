"""Gemma 3: Gemma 2 with q and k norms, and another rope in the sliding layers."""

from dataclasses import replace

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import gemma2
from jaxref.architectures.rope_settings import ropes_by_layer_type
from jaxref.spec import Spec


def describe(settings: Settings) -> Spec:
    if settings.optional_number("attn_logit_softcapping"):
        settings.dispute("attn_logit_softcapping")
    full, sliding = ropes_by_layer_type(settings, parts.head_dim(settings), (1e6, 1e4), "rope_local_base_freq")
    mixer = parts.attention(settings, full, scale=gemma2.query_scale(settings, 62), qk_norm="head")
    settings.ignore("_sliding_window_pattern")  # what transformers derived; it reads layer_types instead
    period = settings.whole("sliding_window_pattern", 6)
    if settings.gguf and not settings.optional_whole("sliding_window"):
        period = 1
    windows = parts.alternating_windows(settings, period)
    mixers = (replace(mixer, window=window, rope=sliding) if window else mixer for window in windows)
    softcap = settings.optional_number("final_logit_softcapping")
    if softcap and settings.prefix == "text_config.":
        settings.dispute("final_logit_softcapping", "ignores it in a multimodal Gemma 3")
        softcap = None
    return gemma2.decoder(settings, "gemma3", mixers, softcap)


DEFAULTS = gemma2.COMMON_DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072}
FAMILY = Family("gemma3", describe, ("gemma3_text", "gemma3"), ("gemma3",), DEFAULTS, wrapper_ties_head=True)
