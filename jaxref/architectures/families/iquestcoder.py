"""IQuest-Coder: Llama under another name. In GGUF it is Llama."""

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import llama
from jaxref.spec import Spec


def describe(settings: Settings) -> Spec:
    return llama.decoder(settings, "iquestcoder", parts.attention(settings))


DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 128}
FIXED, HARMLESS = {"use_sliding_window": False}, ("sliding_window", "max_window_layers")
FAMILY = Family("iquestcoder", describe, ("iquestcoder",), defaults=DEFAULTS, fixed=FIXED, harmless=HARMLESS)
