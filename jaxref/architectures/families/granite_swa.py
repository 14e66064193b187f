"""Granite with windows, sinks, and a base of rope for each layer."""

from dataclasses import replace

from jaxref.architectures import Family, Settings, parts
from jaxref.architectures.families import granite
from jaxref.spec import Attention, Spec


def describe(settings: Settings) -> Spec:
    windows = parts.windows(settings, lambda layer: layer % 4 > 0)
    bases, turns = settings.layer_numbers("layer_rope_theta"), settings.layer_flags("attention.rope_pattern")
    if settings.gguf and not turns:
        settings.note("GGUF does not store layer_rope_theta; every layer has the one rope, as in llama.cpp")
    if bases and any(0 < base <= 1 for base in bases):
        raise settings.invalid("layer_rope_theta", "0, or a number greater than 1, for each layer")

    def of_layer(mixer: Attention, layer: int) -> Attention:
        rope = replace(mixer.rope, base=bases[layer]) if bases and mixer.rope else mixer.rope
        if not (bases or turns or [True] * len(windows))[layer]:
            mixer, rope = replace(mixer, paired_rows=settings.gguf), None
        return replace(mixer, rope=rope, window=windows[layer], sinks=True)

    return granite.decoder(settings, "granite_swa", parts.dense, of_layer)


DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8192,
    "num_key_value_heads": 4,
    "sliding_window": 128,
    "tie_word_embeddings": True,
}
FAMILY = Family("granite_swa", describe, ("granite_swa",), ("granite_swa",), DEFAULTS)
