"""EXAONE 4: norms after the layers only. If it has a window, only the sliding layers have rope."""

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import olmo2
from jaxref.spec import Attention, Spec


def mixers(settings: Settings) -> list[Attention]:
    mixer, pattern = parts.attention(settings, qk_norm="head"), settings.raw("sliding_window_pattern")
    if not settings.optional_whole("sliding_window"):
        settings.layer_types((parts.FULL,), lambda layer: parts.FULL)
        return [mixer] * len(settings.layers)
    if settings.gguf:
        return parts.rope_in_windows(mixer, parts.alternating_windows(settings, 4))
    if not isinstance(pattern, str):
        return parts.rope_in_windows(
            mixer, parts.alternating_windows(settings, settings.whole("sliding_window_pattern", 4))
        )
    if not pattern or set(pattern) - {"L", "G"}:
        raise settings.invalid(
            "sliding_window_pattern", "a period, or letters: L for a local layer, and G for a global one"
        )
    return parts.rope_in_windows(mixer, parts.windows(settings, lambda layer: pattern[layer % len(pattern)] == "L"))


def describe(settings: Settings) -> Spec:
    return olmo2.decoder(settings, "exaone4", mixers(settings))


DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 2048, "num_key_value_heads": 32, "sliding_window": 4096}
OF_DRAFT_LAYERS = "mtp_layer_types", "mtp_sliding_windows", "mtp_loss_scaling_factor", "mtp_share_layers"
FAMILY = Family(
    "exaone4",
    describe,
    ("exaone4", "exaone4_5", "exaone4_5_text"),
    ("exaone4",),
    DEFAULTS,
    fixed={"attention_bias": False},
    harmless=OF_DRAFT_LAYERS,
    text_type="exaone4",
)
