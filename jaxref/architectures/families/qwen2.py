"""Qwen2 and Qwen2.5: biases on q, k and v."""

import operator
from collections.abc import Callable
from dataclasses import replace

from jaxref.architectures import Family, Settings, parts
from jaxref.spec import Attention, Spec

DUAL_CHUNKS, ORIGINAL_CONTEXT = "dual_chunk_attention_config", "original_max_position_embeddings"


def windowed(settings: Settings, mixer: Attention, slides: Callable[[int, int], bool] = operator.ge) -> list[Attention]:
    """Each layer's mixer. `slides` takes a layer and `max_window_layers`. A window that is switched off is none."""
    limit = settings.whole("max_window_layers", 28, least=0)
    window = settings.optional_whole("sliding_window") if settings.flag("use_sliding_window") else None
    settings.ignore("sliding_window")
    types = settings.layer_types(
        (parts.SLIDING, parts.FULL), lambda layer: parts.SLIDING if window and slides(layer, limit) else parts.FULL
    )
    if parts.SLIDING in types and window is None:
        expected = "true, with a sliding_window, since layer_types has sliding layers"
        raise settings.invalid("use_sliding_window", expected)
    return [replace(mixer, window=window if kind == parts.SLIDING else None) for kind in types]


def limit_dual_chunks(settings: Settings) -> None:
    """Dual chunk attention clamps distances in its second chunk, and scales the scores past the original context."""
    if not settings.section(DUAL_CHUNKS):
        return
    chunks = settings.within(DUAL_CHUNKS)
    # These choose an engine's approximation, and are no part of the model.
    chunks.ignore(*(f"sparse_attention_{key}" for key in ("enabled", "threshold", "last_q", "config")))
    size = chunks.whole("chunk_size")
    stride = size - chunks.whole("local_size", least=0, most=size - 1)
    settings.idle_up_to(DUAL_CHUNKS, min(size, 2 * stride, chunks.optional_whole(ORIGINAL_CONTEXT) or size))
    settings.note(f"{DUAL_CHUNKS} is not applied: transformers ignores it")


def describe(settings: Settings) -> Spec:
    limit_dual_chunks(settings)
    settings.expect("use_mrope", False)
    mixers = windowed(settings, parts.attention(settings, qkv_bias=True, output_bias=False))
    return parts.decoder(settings, "qwen2", parts.blocks(settings, mixers, parts.dense, parts.norm(settings)))


DEFAULTS = {"rms_norm_eps": 1e-6, "sliding_window": 4096, "num_key_value_heads": 32, "max_position_embeddings": 32768}
FAMILY = Family("qwen2", describe, ("qwen2",), ("qwen2",), DEFAULTS, wrappers=("llava",), text_model_may_tie_head=True)
