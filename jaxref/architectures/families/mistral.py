"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import llama
from jaxref.spec import Spec


def describe(settings: Settings) -> Spec:
    mixer, norm, window = parts.attention(settings), parts.norm(settings), settings.optional_whole("sliding_window")
    # Ministral names the layers that slide.
    types = settings.layer_types((parts.SLIDING, parts.FULL) if window else (parts.FULL,), lambda _: parts.SLIDING)
    mixers = [replace(mixer, window=window if kind == parts.SLIDING else None) for kind in types]
    return parts.decoder(settings, "mistral", parts.blocks(settings, mixers, parts.dense, norm))


DEFAULTS = {"rms_norm_eps": 1e-6, "sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}
FAMILY = Family(
    "mistral",
    describe,
    ("mistral", "ministral", "mistral3"),
    defaults=DEFAULTS,
    wrapper_ties_head=True,
    wrappers=("llava",),
    wrapped_defaults=llama.SIZES | {"intermediate_size": 14336},
)
